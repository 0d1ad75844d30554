"""From a slow job on real Slurm to a report, or to none. The runs share a cluster, and go on side by side.

With LAGGARD_SAVE_RELEASE=DIR, the first three leave their stores and bundles there, as a release's fixtures.
"""

import json
import os
import shutil
import subprocess
import sys
import unittest
from pathlib import Path

from harness import ROOT
from slurm.cluster import Cluster
from slurm.rig import Analyzer, report_is, shared, start_agents

AUTOMATIC = {"mode": "auto", "test": "auto", "test_after_s": 20}
THROTTLED = "* throttle 64\n* clock 1200\n* temperature 91\n"
# Ends its caller with SIGKILL after each change that it has not made before.
DEADLY_SCONTROL = """#!/bin/sh
/usr/bin/scontrol "$@" || exit
case " $* " in *" show "*) exit ;; esac
grep -qxF "$*" "$0.seen" || { echo "$*" >>"$0.seen"; kill -9 $PPID; }
"""


def nodes(run, *numbers):
    return [f"{run}{number}" for number in numbers or range(1, 6)]


class Slurm(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.rig = rig = shared(cls)
        nvml, tools = rig.dir / "libnvidia-ml.so.1", rig.dir / "tools"
        source = ROOT / "agent/tests/c/fake_nvml.c"
        subprocess.run(["cc", "-shared", "-fPIC", "-pthread", "-o", nvml, source], check=True)
        tools.mkdir()
        for tool in ["squeue", "sinfo"]:
            (tools / tool).symlink_to(f"/usr/bin/{tool}")
        (tools / "scontrol").write_text(DEADLY_SCONTROL)
        (tools / "scontrol").chmod(0o755)

        partitions = {run: nodes(run) for run in ["gpu", "rank", "once", "crash", "stuck"]}
        partitions["crash"].append("crash6")
        partitions["stuck"].append("stuck6")
        cls.slurm = slurm = Cluster(rig, partitions, {"stuck6": "Gres=other:1"})
        cls.analyzers, cls.jobs = {}, {}
        for run, slow_if, settings, options in [
            ("gpu", ["SLURMD_NODENAME=gpu2"], AUTOMATIC, []),
            ("rank", ["SLURM_PROCID=1"], AUTOMATIC, []),
            ("once", ["SLURMD_NODENAME=once2", "SLURM_RESTART_COUNT=0"], AUTOMATIC, []),
            ("crash", ["SLURMD_NODENAME=crash2"], {"slurm": {"bin_dir": tools}}, ["--exclude=crash5", "--array=7"]),
            ("stuck", ["SLURMD_NODENAME=stuck2"], {"spare_wait_s": 5}, ["--no-requeue", "--nodelist=stuck1"]),
        ]:
            cls.analyzers[run] = Analyzer(rig, run, env=slurm.env, **{"slurm": {}, **settings}).start()
            for node in partitions[run]:
                (rig.dir / f"{node}.nvml").write_text(f"* uuid GPU-{node}\n{THROTTLED if node == 'gpu2' else ''}")
            start_agents(rig, partitions[run], [cls.analyzers[run]], nvml)
            task = [sys.executable, Path(__file__).with_name("rank.py"), rig.dir, *slow_if]
            cls.jobs[run] = slurm.submit(run, 4, task, *options)

    def begin(self, run):
        self.run_name, self.analyzer, self.job = run, self.analyzers[run], self.jobs[run]
        self.addCleanup(lambda: self.assertEqual(self.analyzer.compute.mistakes, []))

    def wait_for_job(self, restarts, *numbers):
        wanted = (str(restarts), nodes(self.run_name, *numbers))
        self.rig.wait_for(
            f"job {self.job} to be {wanted}",
            lambda: (self.slurm.job(self.job, "RestartCnt"), self.slurm.hosts(self.job)) == wanted,
        )

    def ask_for_test(self, number):
        """A starved analyzer has no fresh verdict for a moment, and refuses."""
        ask, process = self.analyzer.try_command, self.analyzer.process
        self.rig.wait_for("a test", lambda: ask("cases", "test", number).returncode == 0 or process.poll())

    def judged(self, outcome):
        case = self.analyzer.case(1, lambda case: (case["test"] or {}).get("phase") == "ended")
        print(case["summary"], file=sys.stderr)
        self.assertEqual(case["test"]["outcome"], outcome, case["timeline"])
        return case

    def expect_nothing_left(self, required, excluded):
        own = f"laggard-job-{self.job}-"
        self.rig.wait_for("no reservation", lambda: not any(own in name for name in self.slurm.reservations()))
        self.assertEqual(self.slurm.node_lists(self.job), (required, excluded))

    def export_and_replay(self):
        """The analyzer is stopped before the bundle is judged again."""
        analyzer, bundle = self.analyzer, self.rig.dir / f"{self.run_name}.json"
        analyzer.command("hold", "held-host", "--by", "oncall", "--reason", "a cable is on order")
        self.assertTrue(analyzer.command("cases", "export", 1, "--output", bundle)["replayable"])
        analyzer.stop()
        result = analyzer.command("cases", "replay", bundle)
        self.assertEqual(result["replayed"]["verdict"], "straggler")
        for then, now in zip(result["recorded"]["suspects"], result["replayed"]["suspects"], strict=True):
            self.assertEqual((now["host"], now["cause"]), (f"{self.run_name}2", then["cause"]))
            self.assertAlmostEqual(now["job_slowdown"], then["job_slowdown"], delta=0.02)
        if release := os.environ.get("LAGGARD_SAVE_RELEASE"):
            folder = Path(release) / json.loads(bundle.read_text())["case"]["state"]
            folder.mkdir(parents=True)
            shutil.copy(bundle, folder / "bundle.json")
            shutil.copy(analyzer.data / "laggard.db", folder)

    def test_a_job_that_cannot_be_moved_is_left_alone_and_so_is_a_persons_drain(self):
        self.begin("stuck")
        analyzer, slurm = self.analyzer, self.slurm
        analyzer.case(1, lambda case: case["scheduler_agrees"])
        refusal = analyzer.try_command("cases", "test", 1, token=False)
        self.assertIn("token", refusal.stderr)
        self.assertIsNone(analyzer.case(1)["test"])

        self.ask_for_test(1)
        case = analyzer.case(1, lambda case: case["problem"])
        self.assertIn("--no-requeue", case["problem"]["reason"])
        self.assertIn("--exclude=stuck2", case["next_step"])

        # The one idle node that is left has other devices.
        slurm.run("scontrol", "update", f"JobId={self.job}", "Requeue=1")
        slurm.run("scontrol", "update", "NodeName=stuck5", "State=DRAIN", "Reason=new firmware")
        self.ask_for_test(1)
        self.assertIn("no spare host came", self.judged("inconclusive")["summary"])
        self.wait_for_job(0, 1, 2, 3, 4)
        self.assertEqual(slurm.node("stuck2"), ("allocated", "none"))

        slurm.run("scontrol", "update", "NodeName=stuck5", "State=RESUME")
        slurm.run("scontrol", "update", "NodeName=stuck6", "State=DRAIN", "Reason=new firmware")
        slurm.run("scontrol", "update", "NodeName=stuck2", "State=DRAIN", "Reason=a loud fan")
        self.rig.wait_for("the spare", lambda: slurm.node("stuck5") == ("idle", "none"))
        self.ask_for_test(1)
        analyzer.case(1, lambda case: case["test"]["phase"] in ["waiting", "measuring", "ended"])
        analyzer.command("cases", "dismiss", 1)
        analyzer.case(1, lambda case: [task["kind"] for task in case["tasks"]] in [[], ["unpin"]])
        self.rig.wait_for("the job to run again", lambda: slurm.job(self.job, "State") == "RUNNING")
        self.expect_nothing_left("stuck1", "")
        analyzer.case(1, lambda case: not case["tasks"])
        self.assertEqual(slurm.node("stuck2")[1], "a loud fan")

    def test_a_move_survives_sigkill_after_each_of_its_commands(self):
        self.begin("crash")
        analyzer, deaths = self.analyzer, 0
        analyzer.case(1, lambda case: case["scheduler_agrees"] and case["slow_for_s"] > 5)
        self.ask_for_test(1)

        def moved():
            nonlocal deaths
            if analyzer.process.poll() is not None:
                deaths += 1
                analyzer.launch()
            return analyzer.get("cases/1")["test"]["phase"] == "measuring"

        self.rig.wait_for("the move", moved, 120)
        changes = (self.rig.dir / "tools/scontrol.seen").read_text()
        for change in [
            "State=DRAIN",
            "create reservation",
            "ReservationName=\n",
            "delete",
            "requeue",
            "StartTime=now\n",
        ]:
            self.assertIn(change, changes)
        self.assertEqual(deaths, len(changes.splitlines()))
        self.wait_for_job(1, 1, 3, 4, 6)
        self.judged("confirmed")
        self.expect_nothing_left("", "crash5")
        request = analyzer.case(1, report_is("dry_run"))["report"]["request"]
        self.assertIn("/zones/test-zone/instances/crash2/reportHostAsFaulty?requestId=", request["url"])
        self.assertNotIn("send", analyzer.compute.steps)

    def test_a_throttled_host_is_drained_swapped_confirmed_and_reported_once(self):
        self.begin("gpu")
        self.assertGreater(self.judged("confirmed")["test"]["speedup"]["low"], 0)
        case = self.analyzer.case(1, report_is("done"))
        self.assertEqual((case["state"], case["host"], case["suspect"]["cause"]), ("reported", "gpu2", "gpu"))
        self.assertEqual(case["hardware"]["gpu_uuids"], ["GPU-gpu2-0"])
        self.assertEqual({event["by"] for event in case["timeline"]}, {"laggard"})
        self.assertEqual(self.slurm.node("gpu2"), ("drained", "straggler: laggard case 1"))
        self.wait_for_job(1, 1, 3, 4, 5)
        self.assertEqual(len(self.analyzer.cases()), 1)
        self.export_and_replay()
        self.assertEqual(self.analyzer.compute.reported, ["gpu2"])
        self.assertEqual(self.analyzer.compute.request_ids, [case["report"]["request_id"]])

    def test_slowness_that_any_restart_cures_files_nothing(self):
        self.begin("once")
        self.judged("confirmed")
        case = self.analyzer.case(1, report_is("proposed"))
        self.assertIn("the restart alone may have cured the job", case["next_step"])
        self.wait_for_job(1, 1, 3, 4, 5)
        self.export_and_replay()
        self.assertNotIn("send", self.analyzer.compute.steps)

    def test_slowness_that_follows_the_rank_clears_the_host_and_resumes_it(self):
        self.begin("rank")
        self.assertIn("The slowness stayed with the", self.judged("cleared")["summary"])
        self.rig.wait_for("the node's return", lambda: self.slurm.node("rank2") == ("idle", "none"))
        jobs = self.analyzer.until("jobs", lambda seen: any(job["verdict"] == "workload" for job in seen["jobs"]))
        spared = [(host["host"], host["rule"]) for job in jobs["jobs"] for host in job["not_named"]]
        self.assertIn(("rank3", "follows_rank"), spared)
        self.assertEqual([case["host"] for case in self.analyzer.get("cases?all=true")["cases"]], ["rank2"])

        # The rank's new host is named once a counter shows a fault of its own.
        script, changed = self.rig.dir / "rank3.nvml", self.rig.dir / "rank3.nvml.new"
        changed.write_text(script.read_text() + THROTTLED)
        changed.rename(script)
        heir = self.analyzer.case(2, lambda case: "will not test it by itself" in case["next_step"])
        self.assertEqual(heir["host"], "rank3")
        self.wait_for_job(1, 1, 3, 4, 5)

        # The first move must not stand in the way of a second.
        self.ask_for_test(2)
        self.wait_for_job(2, 1, 2, 4, 5)
        self.analyzer.command("cases", "dismiss", 2)
        self.analyzer.case(2, lambda case: not case["tasks"])
        self.expect_nothing_left("", "")
        self.export_and_replay()
        self.assertNotIn("send", self.analyzer.compute.steps)
