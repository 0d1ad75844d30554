"""What a move leaves to other jobs, to people and to chance on real Slurm. The runs go on side by side."""

import sys
import unittest
from pathlib import Path

from slurm.cluster import Cluster
from slurm.rig import Analyzer, shared, start_agents

RUNS = {"queue": 6, "dead": 6, "held": 5, "booked": 5}
# Runs the script `after-requeue` once, at the moment when the job has no nodes.
SCONTROL = """#!/bin/sh
/usr/bin/scontrol "$@" || exit
hook=$(dirname "$0")/after-requeue
case $1 in requeue*) if [ -e "$hook" ]; then mv "$hook" "$hook.done"; . "$hook.done"; fi ;; esac
"""


class Moves(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.rig = rig = shared(cls)
        partitions = {run: [f"{run}{number}" for number in range(1, count + 1)] for run, count in RUNS.items()}
        extras = {node: "Features=fast" for node in partitions["booked"]}
        cls.slurm = slurm = Cluster(rig, partitions, extras, requeue_delay_s=15)
        slurm.run("scontrol", "update", "NodeName=queue2", "NodeHostName=vm-two")
        booking = ["ReservationName=team", "Users=root", "Nodes=booked[1-5]", "StartTime=now", "Duration=600"]
        slurm.run("scontrol", "create", "reservation", *booking)
        cls.analyzers, cls.jobs = {}, {}
        for run, members in partitions.items():
            tools = rig.dir / f"{run}-tools"
            tools.mkdir()
            for tool in ["squeue", "sinfo"]:
                (tools / tool).symlink_to(f"/usr/bin/{tool}")
            (tools / "scontrol").write_text(SCONTROL)
            (tools / "scontrol").chmod(0o755)
            cls.analyzers[run] = analyzer = Analyzer(rig, run, env=slurm.env, slurm={"bin_dir": tools})
            analyzer.compute.absent.add("queue2")
            for node in members:
                (rig.dir / f"{node}.nvml").touch()
            start_agents(rig, members, [analyzer.start()])
            task = [sys.executable, Path(__file__).with_name("rank.py"), rig.dir, f"SLURMD_NODENAME={run}2"]
            options = ["--reservation=team", "--constraint=fast"] if run == "booked" else []
            cls.jobs[run] = slurm.submit(run, 4, task, "--time=120", *options)
        # Left to itself, Slurm would now start with the sixth node of these partitions.
        slurm.run("scontrol", "update", "NodeName=queue[1-5],dead[1-5]", "Weight=10")

    def begin(self, run):
        self.run_name, self.analyzer, self.job = run, self.analyzers[run], self.jobs[run]
        return self.analyzer.case(1, lambda case: case["scheduler_agrees"])

    def after_requeue(self, script):
        (self.rig.dir / f"{self.run_name}-tools/after-requeue").write_text(script)

    def ask_for_test(self):
        """A starved analyzer has no fresh verdict for a moment, and refuses."""
        ask, process = self.analyzer.try_command, self.analyzer.process
        self.rig.wait_for("a test", lambda: ask("cases", "test", 1).returncode == 0 or process.poll())

    def wait_for_problem(self, text):
        return self.analyzer.case(1, lambda case: text in (case["problem"] or {}).get("reason", ""))

    def wait_for_job(self, restarts, *numbers):
        wanted = (str(restarts), [f"{self.run_name}{number}" for number in numbers])
        self.rig.wait_for(
            f"job {self.job} to be {wanted}",
            lambda: (self.slurm.job(self.job, "RestartCnt"), self.slurm.hosts(self.job)) == wanted,
        )

    def wait_for_no_reservation(self):
        own = f"laggard-job-{self.job}-"
        self.rig.wait_for("no reservation", lambda: not any(own in name for name in self.slurm.reservations()), 120)

    def queue(self, *options):
        words = ["--parsable", f"--partition={self.run_name}", "--output=/dev/null", *options, "--wrap", "sleep 600"]
        job = self.slurm.run("sbatch", *words).strip()
        self.rig.wait_for("the job to be looked at", lambda: self.slurm.job(job, "Reason") != "None")
        return job

    def test_a_job_that_is_queued_behind_the_test_gets_neither_the_kept_nodes_nor_the_spare(self):
        self.begin("queue")
        rival = self.queue("--nodes=3")
        self.slurm.run("scontrol", "update", f"JobId={rival}", "Priority=4294967000")
        plan = self.rig.wait_for("a plan", lambda: self.analyzer.try_command("cases", "test", 1, "--plan").stdout)
        self.assertRegex(plan, r"(?s)Cordons queue2 .*Reserve .*Spare hosts\s+queue5\s.*batch script starts again")
        self.assertEqual((self.slurm.node("queue2")[1], self.analyzer.case(1)["test"]), ("none", None))
        # The scheduler makes several passes while the nodes are free.
        self.after_requeue("sleep 6")
        self.ask_for_test()
        self.wait_for_job(1, 1, 3, 4, 5)
        self.wait_for_no_reservation()
        self.assertEqual(self.slurm.job(rival, "State"), "PENDING")
        self.assertEqual(self.slurm.job(self.job, "TimeLimit"), "2:00:00")
        self.assertEqual(self.slurm.node_lists(self.job), ("", ""))
        instance = self.analyzer.case(1, lambda case: case["instance"])["instance"]
        self.assertEqual(instance["resource"].rpartition("/")[2], "vm-two", "the node's NodeHostName")

    def test_a_job_restarts_and_outlives_its_reservation_though_the_analyzer_never_returns(self):
        self.begin("dead")
        self.after_requeue("kill -9 $PPID")
        self.ask_for_test()
        self.wait_for_job(1, 1, 3, 4, 5)
        self.assertEqual(self.analyzer.process.poll(), -9)
        name = self.slurm.job(self.job, "Reservation")
        self.assertEqual(name, f"laggard-job-{self.job}-0")
        self.slurm.run("scontrol", "update", f"ReservationName={name}", "EndTime=now+2")
        self.wait_for_no_reservation()
        fields = [self.slurm.job(self.job, field) for field in ["State", "RestartCnt", "TimeLimit", "Reservation"]]
        self.assertEqual(fields, ["RUNNING", "1", "2:00:00", "(null)"])
        self.assertEqual(self.slurm.node_lists(self.job), ("", ""))

    def test_a_job_that_would_not_get_its_nodes_back_is_left_alone_and_a_persons_hold_stays(self):
        self.begin("held")
        slurm = self.slurm
        # Its present run ends before the maintenance starts, and a new one would not.
        downtime = ["ReservationName=repairs", "Users=root", "Nodes=held3", "StartTime=now+120minutes", "Duration=60"]
        slurm.run("scontrol", "create", "reservation", *downtime, "Flags=MAINT")
        self.ask_for_test()
        self.wait_for_problem("reservation repairs takes held3")
        slurm.run("scontrol", "update", "ReservationName=repairs", "StartTime=now+1days")
        slurm.run("scontrol", "update", "NodeName=held4", "State=DRAIN", "Reason=new firmware")
        self.ask_for_test()
        self.wait_for_problem("held4 takes no new job: draining, new firmware")
        slurm.run("scontrol", "update", "NodeName=held4", "State=RESUME")
        self.rig.wait_for("the node to answer", lambda: slurm.node("held4")[0] == "allocated")
        self.wait_for_job(0, 1, 2, 3, 4)

        self.after_requeue(f"/usr/bin/scontrol hold {self.job}")
        self.ask_for_test()
        self.analyzer.case(1, lambda case: "JobHeldAdmin" in case["summary"])
        self.analyzer.command("cases", "dismiss", 1)
        self.analyzer.case(1, lambda case: not case["tasks"])
        self.wait_for_no_reservation()
        self.assertEqual([slurm.job(self.job, field) for field in ["State", "Reason"]], ["PENDING", "JobHeldAdmin"])

    def test_a_job_in_a_reservation_waits_for_its_rivals_and_is_put_back_on_bad_constraints(self):
        self.begin("booked")
        slurm, rival = self.slurm, self.queue("--nodes=3", "--reservation=team")
        self.ask_for_test()
        self.wait_for_problem(f"job {rival} is queued")
        features = "/usr/bin/scontrol update NodeName=booked5 AvailableFeatures={0} ActiveFeatures={0}"
        self.after_requeue(features.format("slow"))
        slurm.run("scancel", rival)
        self.wait_for_problem("BadConstraints")
        self.wait_for_job(1, 1, 2, 3, 4)
        self.assertEqual(slurm.node_lists(self.job), ("", ""))

        slurm.run(*features.format("fast").split())
        self.analyzer.case(1, lambda case: case["job"]["attempt"] == 1 and case["scheduler_agrees"])
        self.ask_for_test()
        self.wait_for_job(2, 1, 3, 4, 5)
        self.assertEqual((slurm.job(self.job, "Reservation"), slurm.node_lists(self.job)[0]), ("team", "booked[1,3-5]"))

        # Slurm keeps a running job's lists of nodes, so Laggard puts them back when it is next queued.
        self.analyzer.command("cases", "dismiss", 1)
        self.analyzer.case(1, lambda case: [task["kind"] for task in case["tasks"]] == ["unpin"])
        slurm.run("scontrol", "requeuehold", self.job)
        self.rig.wait_for("the job's own lists", lambda: slurm.node_lists(self.job) == ("", ""))
        self.assertEqual(slurm.job(self.job, "Reason"), "job requeued in held state", "a person's hold stays")
