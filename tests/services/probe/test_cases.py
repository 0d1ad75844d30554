"""Cases that the real probe decides, through real Slurm. The runs share a cluster, and go on side by side."""

import json
import os
import shlex
import subprocess
import sys
import time
import unittest

from harness import BIN, ROOT
from probe.machines import ENVIRONMENT, OUTSIDE, Machine, Network
from slurm.cluster import Cluster
from slurm.rig import Analyzer, report_is, shared, start_agents

SHARE, SLOW_SHARE = 0.2, 0.14
# Runs the probe on a node's machine, with the node's own token, where the nodes' names resolve.
ON_NODE = """#!/bin/sh
export {environment} LAGGARD_TOKEN_FILE={dir}/$SLURMD_NODENAME.token
exec "{dir}/$SLURMD_NODENAME.enter" unshare --mount sh -c 'mount --bind {dir}/hosts /etc/hosts && exec "$@"' sh "$@"
"""
# Ends its caller with SIGKILL after each change that it has not made before.
DEADLY = """#!/bin/sh
"/usr/bin/${0##*/}" "$@" || exit
case " $* " in *" show "*) exit ;; esac
grep -qxF -- "$*" "$0.seen" || { echo "$*" >>"$0.seen"; kill -9 $PPID; }
"""


def script(path, text):
    path.write_text(text)
    path.chmod(0o755)
    return path


class Cases(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.rig = rig = shared(cls)
        sizes = {"end": 4, "move": 7, "own": 3}
        cls.nodes = {run: [f"{run}{number}" for number in range(1, size + 1)] for run, size in sizes.items()}
        names = [node for nodes in cls.nodes.values() for node in nodes]
        network, hosts, tokens = Network(rig), ["127.0.0.1 localhost"], ["for-all-the-agents"]
        cls.processors, cores = {}, sorted(os.sched_getaffinity(0))
        for number, node in enumerate(names):
            machine = Machine(network, number, SLOW_SHARE if node.endswith("2") else SHARE)
            cls.processors[node] = machine.processor
            # A shared machine's cores differ in speed from moment to moment, so a run's hosts have the same one.
            machine.enter += ["taskset", "--cpu-list", str(cores[list(sizes).index(node[:-1]) % len(cores)])]
            script(rig.dir / f"{node}.enter", f'#!/bin/sh\nexec {shlex.join(machine.enter)} "$@"\n')
            hosts.append(f"{machine.address} {node}")
            tokens.append(f"only-for-the-host-{node} {node}")
            (rig.dir / f"{node}.token").write_text(tokens[-1])
            (rig.dir / f"{node}.nvml").touch()
        for name, lines in [("hosts", hosts), ("tokens", tokens), ("agents.token", tokens[:1])]:
            (rig.dir / name).write_text("\n".join(lines) + "\n")
        environment = shlex.join(f"{name}={value}" for name, value in ENVIRONMENT.items())
        on_node = script(rig.dir / "on-node", ON_NODE.format(dir=rig.dir, environment=environment))
        tools = rig.dir / "tools"
        tools.mkdir()
        for tool in ["squeue", "sinfo"]:
            (tools / tool).symlink_to(f"/usr/bin/{tool}")
        for tool in ["scontrol", "sbatch", "scancel"]:
            script(tools / tool, DEADLY)

        cls.slurm = slurm = Cluster(rig, cls.nodes, {"move7": "Gres=other:1"}, requeue_delay_s=10)
        probe = [on_node, BIN / "laggard", "probe"]
        own = ["srun", "-p", "own", "-N3", *probe, "--exclude-list", "--history", rig.dir / "history"]
        cls.own_probe = subprocess.Popen(own, env=slurm.env, stdout=subprocess.PIPE, text=True)
        cls.analyzers, cls.jobs = {}, {}
        for run, settings in [("end", {"slurm": {"bin_dir": tools}}), ("move", {"slurm": {}, "test": "auto"})]:
            env = {**slurm.env, "A_SECRET": "of the analyzer"}
            analyzer = Analyzer(rig, run, env=env, mode="auto", probe="auto", test_after_s=10, **settings)
            analyzer.url = analyzer.url.replace("127.0.0.1", OUTSIDE)
            analyzer.access_settings = {"agent_tokens_file": rig.dir / "tokens", "allow_anonymous": True}
            analyzer.cases_settings["probe_command"] = [*probe, "--analyzer", analyzer.url]
            cls.analyzers[run] = analyzer.start()
            start_agents(rig, cls.nodes[run], [analyzer], options=["--token-file", rig.dir / "agents.token"])
            task = [sys.executable, ROOT / "tests/services/slurm/rank.py", rig.dir, f"SLURMD_NODENAME={run}2"]
            cls.jobs[run] = slurm.submit(run, 4, task)

    def probe_jobs(self, run):
        """The nodes of each one that runs, by id."""
        listed = self.slurm.run("squeue", "-h", "-p", run, "-t", "RUNNING", "-o", "%j %A").splitlines()
        ids = [line.split()[1] for line in listed if line.startswith("laggard-probe-")]
        return {job: self.slurm.hosts(job) for job in ids}

    def test_a_suspect_is_probed_after_its_job_ends_is_reported_with_no_restart_and_returns_by_passing(self):
        analyzer, slurm, job, deaths = self.analyzers["end"], self.slurm, self.jobs["end"], []
        # A team has the nodes, and all are to be serviced next week.
        for settings in [
            ["ReservationName=team", "Nodes=end[1-4]", "StartTime=now", "Flags=IGNORE_JOBS"],
            ["ReservationName=service", "Nodes=end[1-4]", "StartTime=now+7days", "Flags=MAINT,IGNORE_JOBS"],
        ]:
            slurm.run("scontrol", "create", "reservation", "Users=root", "Duration=600", *settings)
        own = ["-p", "end", "-w", "end2", "--reservation=team", "--time=10"]
        waiting = slurm.run("sbatch", "--parsable", *own, "--wrap", "sleep 600").strip()

        def until(what, condition):
            """Starts the analyzer again whenever it has been killed, once Slurm has had time to start jobs."""

            def probe():
                if analyzer.process.poll() is not None:
                    deaths.append(what)
                    time.sleep(2)
                    analyzer.launch()
                self.assertEqual(slurm.job(waiting, "State"), "PENDING", f"a job got the host before {what}")
                return condition(analyzer.get("cases/1"))

            self.rig.wait_for(what, probe, 240)
            return analyzer.get("cases/1")

        def order_probe():
            """An order is lost if the analyzer is killed meanwhile, as it may be while it has a task."""
            until("the end of its tasks", lambda case: not case["tasks"])
            print(analyzer.try_command("cases", "probe", 1).stderr, end="", file=sys.stderr)

        until("the cordon", lambda case: (case["probing"] or {}).get("phase") == "waiting")
        self.assertEqual((slurm.node("end2")[0], slurm.job(job, "State")), ("draining", "RUNNING"))
        self.assertEqual(slurm.job(job, "RestartCnt"), "0")
        slurm.run("scancel", job)
        until("the probe", lambda case: case["probing"]["phase"] == "running" and self.probe_jobs("end"))
        ((probe_job, hosts),) = self.probe_jobs("end").items()
        self.assertEqual((len(hosts), "end2" in hosts), (3, True))
        (pid, *_) = self.rig.wait_for("its processes", self.processors["end2"].processes)
        with open(f"/proc/{pid}/environ") as environment:
            self.assertNotIn("A_SECRET", environment.read())
        self.assertGreaterEqual(len(deaths), 5)

        case = until("the report", report_is("done"))
        print(case["probes"], file=sys.stderr)
        self.assertEqual((case["test"], case["physical_evidence"]), (None, True))
        self.assertIn("The matrix product on CPU 0 is", case["probes"][0]["findings"][0])
        self.assertEqual((analyzer.compute.reported, analyzer.compute.mistakes), (["end2"], []))
        self.assertEqual(slurm.node("end2"), ("drained", "straggler: laggard case 1"))
        self.assertEqual([name for name in slurm.reservations() if case["probes"][0]["run"] in name], [])
        self.assertIn("end2: slow", analyzer.try_command("cases", "show", 1).stdout)

        # The analyzer is dead when this probe's job ends, and the host still takes no other.
        self.processors["end2"].cap(SHARE)
        order_probe()
        until("a second probe", lambda case: case["probing"]["phase"] == "running" and self.probe_jobs("end"))
        analyzer.kill()
        slurm.run("scancel", *self.probe_jobs("end"))
        self.rig.wait_for("the idle host", lambda: slurm.node("end2")[0] == "maint")
        time.sleep(3)
        case = until("its end", lambda case: not case["probing"] and not case["tasks"])
        self.assertEqual((case["state"], case["probes"][1]["result"]), ("reported", "unknown"))

        # Noise may give unknown, and never a return.
        for probes in range(3, 6):
            order_probe()
            case = until("a result", lambda case, probes=probes: len(case["probes"]) == probes)
            if case["probes"][-1]["result"] != "unknown":
                break
        print([probe["result"] for probe in case["probes"]], file=sys.stderr)
        self.assertEqual((case["state"], case["probes"][-1]["result"]), ("repaired", "pass"), case["probes"])

        def is_back():
            if analyzer.process.poll() is not None:
                analyzer.launch()
            return slurm.job(waiting, "State") == "RUNNING"

        self.rig.wait_for("the host to take a job", is_back)
        self.assertNotIn(probe_job, slurm.run("squeue", "-h", "-o", "%A").split())

    def test_a_suspect_is_probed_after_a_move_and_that_lets_auto_mode_report_it(self):
        analyzer = self.analyzers["move"]
        analyzer.case(1, lambda case: case["cordoned"])
        waiting = self.slurm.run("sbatch", "--parsable", "-p", "move", "-w", "move2", "--wrap", "true").strip()
        case = analyzer.case(1, report_is("done"), 240)
        self.assertEqual(self.slurm.job(waiting, "State"), "PENDING")
        self.assertEqual((case["test"]["outcome"], [it["result"] for it in case["probes"]]), ("confirmed", ["slow"]))
        self.assertEqual((analyzer.compute.reported, case["physical_evidence"]), (["move2"], True))
        probed = [node for node in self.nodes["move"] if analyzer.get(f"probes?host={node}")["probes"]]
        # The job has the spare, and the last node has other devices.
        self.assertEqual(probed, ["move2", "move6"])

    def test_srun_gives_a_list_that_sbatch_excludes(self):
        excluded = self.own_probe.communicate(timeout=240)[0].strip()
        self.assertEqual((excluded, self.own_probe.returncode), ("own2", 3))
        # Outside their machines, only Slurm knows the nodes' addresses. They meet, and have no PyTorch.
        bare = ["srun", "-p", "own", "-N3", BIN / "laggard", "probe", "--json", "--python=false"]
        hosts = json.loads(subprocess.run(bare, env=self.slurm.env, stdout=subprocess.PIPE, check=False).stdout)
        self.assertEqual([result["trouble"] for result in hosts["hosts"]], ["crashed"] * 3)
        job = self.slurm.submit("own", 2, ["sleep", "60"], f"--exclude={excluded}")
        self.assertEqual(self.slurm.hosts(job), ["own1", "own3"])
        # That of a run which names nobody.
        self.slurm.submit("own", 1, ["sleep", "60"], "--exclude=")
