"""`laggard run` from the wheel, as a user without root, around scripts that never mention it.

Each job meets each fault if LAGGARD_ALL_JOBS is set, which takes half an hour. Else a few do.
"""

import itertools
import json
import os
import re
import shutil
import ssl
import statistics
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import packaged
from harness import ServiceTest, fetch_json

JOBS = {
    "ddp": ["ddp.py"],
    "fsdp": ["sharded.py", "fsdp"],
    "tp": ["sharded.py", "tp"],
    "pipeline": ["pipeline.py"],
    "trainer": ["trainer.py"],
}
FAULTS = ["healthy", "slow", "loader", "hang", "mismatch"]
USUAL = {
    ("fsdp", "healthy"),
    ("tp", "hang"),
    ("pipeline", "slow"),
    ("trainer", "loader"),
    ("ddp", "slow"),
    ("ddp", "mismatch"),
}
RANKS = 4
# The step from which a fault acts, and the last.
ONSET, STEPS = 45, 100
# A log is steady if its median step is under this multiple of its shortest.
STEADY_RATIO, MOST_RUNS = 1.04, 3
NOBODY = 65534
# An address of this network namespace that is not loopback's.
ADDRESS = "10.99.0.1"
STARTUP_S = 300


class Run(ServiceTest):
    def setUp(self):
        super().setUp()
        shutil.copytree(Path(__file__).with_name("jobs"), self.dir / "jobs")
        self.dir.chmod(0o1777)

    def launch(self, name, *command, fault="none:0:0", steps=STEPS, **env):
        env |= {**packaged.CLEAN, "FAULT": fault, "STEPS": str(steps), "STOP": str(self.dir / "stop")}
        env |= dict.fromkeys(["OUT", "HOME", "TMPDIR"], str(self.dir))
        env.setdefault("LAGGARD_TIMINGS_SOCKET", str(self.dir / "no-agent"))
        # Another Python may be where only root can read it.
        user = {} if "LAGGARD_PYTHON" in os.environ else {"user": NOBODY, "group": NOBODY, "extra_groups": []}
        launcher = [packaged.installed() / "laggard", "run", "--json", "--", packaged.installed() / "python"]
        return self.start(name, *launcher, *command, env=env, cwd=self.dir, **user)

    def torchrun(self, job, node=0, nodes=1, address="127.0.0.1", **options):
        script, *arguments = JOBS[job]
        place = ["--nnodes", nodes, "--node-rank", node, "--nproc-per-node", RANKS // nodes, "--master-addr", address]
        command = ["-m", "torch.distributed.run", *place, f"jobs/{script}", *arguments]
        return self.launch(f"node-{node}", *command, **options)

    def printed(self, name="node-0"):
        return (self.dir / f"{name}.log").read_text()

    def result(self, launcher, name="node-0", code=0):
        self.wait_for("the job to end", lambda: launcher.poll() is not None, STARTUP_S)
        if code is not None:
            self.assertEqual(launcher.returncode, code, self.printed(name))
        (job,) = json.loads(self.printed(name).splitlines()[-1])["jobs"]
        print(f"{job['verdict']}: {job['summary']}", file=sys.stderr)
        return job

    def step_ends_s(self):
        return [float(time_s) for time_s in re.findall(r"step \d+ (\d+\.\d{4})", self.printed())]

    def steps_s(self):
        return [end_s - start_s for start_s, end_s in itertools.pairwise(self.step_ends_s())]

    def name(self, job, rank, cause):
        """Checks the suspect, and gives by how much its cost is off the log's."""
        self.assertEqual([(it["ranks"], it["cause"]) for it in job["suspects"]], [([rank], cause)], job)
        self.assertIn("laggard: straggler: ", self.printed())
        (suspect,), (before_s, after_s) = job["suspects"], self.halves_s()
        delay_s = job["first_data_s"] + suspect["flagged_after_s"] - self.step_ends_s()[ONSET - 1]
        ours, cost = suspect["job_slowdown"], statistics.median(after_s) / statistics.median(before_s) - 1
        print(f"named after {delay_s:.0f} s; cost {ours:.3f}, by the log {cost:.3f}", file=sys.stderr)
        self.assertTrue(0 < delay_s <= 60, delay_s)
        return abs(ours - cost)

    def halves_s(self):
        """The steps before the fault and with it. A loader's worker is a few batches ahead."""
        return self.steps_s()[: ONSET - 1], self.steps_s()[ONSET + 2 :]

    def assert_named(self, run, rank, cause):
        """Other work on the machine changes the log's steps too. A run that it has plainly spoilt is repeated."""
        for _ in range(MOST_RUNS):
            (self.dir / "node-0.log").unlink(missing_ok=True)
            job = run()
            error = self.name(job, rank, cause)
            if error <= 0.05 or all(statistics.median(half) < STEADY_RATIO * min(half) for half in self.halves_s()):
                break
        self.assertLessEqual(error, 0.05)
        return job

    def check_healthy(self, name):
        job = self.result(self.torchrun(name, steps=85))
        # On a busy machine the ranks are late by turns, which is rightly called the workload's doing.
        self.assertIn(job["verdict"], ["healthy", "workload"], job)
        self.assertNotRegex(self.printed(), "laggard: (straggler|hung)")
        self.assertAlmostEqual(job["step_time_s"] / statistics.median(self.steps_s()), 1, delta=0.03)
        phases = {it["phase"]: it["most_s"] for it in job["phases"]}
        self.assertGreater(phases["data_loader"], 0, phases)
        # The others' checkpoints take under 0.1 ms of the mean step.
        self.assertTrue(phases["checkpoint"] > 0 or name in ["ddp", "pipeline"], phases)
        (report,) = self.dir.glob("laggard-*.html")
        self.assertIn(job["summary"], report.read_text())
        self.assertEqual([*self.dir.glob("laggard-run-*"), *self.dir.glob("laggard-node-*")], [])

    def check_slow(self, name):
        self.assert_named(lambda: self.result(self.torchrun(name, fault=f"slow:2:{ONSET}")), 2, "compute")

    def check_loader(self, name):
        # A later stage of a pipeline would have its batch before its input came.
        rank = 0 if name == "pipeline" else 1
        job = self.assert_named(lambda: self.result(self.torchrun(name, fault=f"loader:{rank}:{ONSET}")), rank, "input")
        self.assertRegex(job["summary"], rf"rank {rank} waits \d\d\d ms for its DataLoader; its peers, \d+ ms")
        self.assertIsNone(job["suspects"][0]["proposed_report"])

    def end_when_hung(self, launcher):
        """gloo ends some jobs whose calls do not match, and leaves others waiting."""
        self.wait_for("a hang", lambda: "laggard: hung" in self.printed() or launcher.poll() is not None, STARTUP_S)
        launcher.terminate()
        job = self.result(launcher, code=None)
        self.assertNotEqual(launcher.returncode, 0)
        self.assertEqual((job["verdict"], [it["rank"] for it in job["missing_ranks"]]), ("hung", [1]), job)
        return job

    def assert_stack_is_shown(self, job):
        self.assertIn("rank 1 on", job["summary"])
        self.assertRegex(job["stacks"][0]["frames"][0], r"workload.py:\d+ in wait_for_lost_file")
        (report,) = self.dir.glob("laggard-*.html")
        self.assertTrue("wait_for_lost_file" in self.printed() and "wait_for_lost_file" in report.read_text())

    def check_hang(self, name):
        self.assert_stack_is_shown(self.end_when_hung(self.torchrun(name, fault="hang:1:22")))

    def check_mismatch(self, name):
        job = self.end_when_hung(self.torchrun(name, fault="mismatch:1:20"))
        self.assertRegex(job["summary"], r"rank 1 on \S+ called broadcast number \d+ instead")

    def test_a_call_of_another_size_is_told_even_if_it_ends_the_job(self):
        job = self.end_when_hung(self.torchrun("ddp", fault="size:1:10"))
        self.assertIn("called it with 256 bytes, not 8, instead", job["summary"])

    def test_a_rank_that_collects_garbage_is_no_suspect(self):
        job = self.result(self.torchrun("ddp", fault="collects:2:10", steps=55))
        self.assertEqual((job["verdict"], job["suspects"]), ("workload", []), job)
        self.assertRegex(job["summary"], r"Rank 2 collects garbage for \d\d\d ms a step")

    def test_two_nodes_find_each_other_and_let_nobody_else_in(self):
        subprocess.run(["ip", "addr", "replace", f"{ADDRESS}/32", "dev", "lo"], check=True)
        options = {"nodes": 2, "address": ADDRESS, "fault": f"slow:2:{ONSET}"}
        nodes = [self.torchrun("ddp", node, LAGGARD_HOST=f"node-{node}", **options) for node in range(2)]
        self.wait_for("both nodes", lambda: len(list(self.dir.glob("laggard-node-*/token"))) == 2, STARTUP_S)
        self.assertEqual({it.stat().st_mode & 0o777 for it in self.dir.glob("laggard-*-*/")}, {0o700})
        offer = json.loads(next(self.dir.glob("laggard-run-*/offer")).read_text())
        trust = ssl.create_default_context(cadata=offer["certificate"])
        opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=trust)
        )
        # A digest is all that can be read from the job's store.
        digest = next(self.dir.glob("laggard-run-*/digest")).read_text()
        for path, token in itertools.product(["/leave", "/api/v1/reports"], ["", digest]):
            url = f"https://{ADDRESS}:{offer['port']}{path}"
            with self.assertRaisesRegex(urllib.error.HTTPError, "401"):
                opener.open(urllib.request.Request(url, b"", {"Authorization": f"Bearer {token}"}), timeout=30)

        first, second = (self.result(launcher, f"node-{node}") for node, launcher in enumerate(nodes))
        self.name(first, 2, "compute")
        for job in [first, second]:
            self.assertEqual((job["host_count"], [it["host"] for it in job["suspects"]]), (2, ["node-1"]), job)

    def test_a_launcher_for_each_rank_as_under_srun_also_feeds_the_hosts_agent(self):
        programs, socket, analyzer = packaged.installed(), self.dir / "agent.sock", "127.0.0.1:9470"
        self.start("analyzer", programs / "laggard", "serve", "--listen", analyzer, "--data-dir", self.dir / "data")
        options = ["--analyzer", f"http://{analyzer}", "--no-metrics", "--timings-socket", socket]
        self.start("agent", programs / "laggard-agent", *options)
        self.wait_for("the agent", socket.exists)
        env = {"WORLD_SIZE": str(RANKS), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29501", "SLURM_JOB_ID": "4711"}
        env |= {"LAGGARD_TIMINGS_SOCKET": str(socket), "fault": "hang:1:22"}
        tasks = [self.launch(f"node-{rank}", "jobs/ddp.py", RANK=str(rank), **env) for rank in range(RANKS)]
        self.wait_for("a hang", lambda: "laggard: hung" in self.printed(), STARTUP_S)
        self.assertEqual(len(list(self.dir.glob("laggard-node-*"))), 1)
        (seen,) = fetch_json(f"http://{analyzer}/api/v1/jobs")["jobs"]
        self.assertEqual((seen["id"], [it["rank"] for it in seen["stacks"]]), ("4711", [1]), seen)

        for task in tasks:
            task.terminate()
        for rank, task in enumerate(tasks):
            job = self.result(task, f"node-{rank}", code=None)
            self.assertEqual((job["id"], job["verdict"], job["host_count"]), ("4711", "hung", 1), job)
        self.assert_stack_is_shown(job)


def add_test(job, fault):
    setattr(Run, f"test_{job}_{fault}", lambda test: getattr(test, f"check_{fault}")(job))


for pair in itertools.product(JOBS, FAULTS) if os.environ.get("LAGGARD_ALL_JOBS") else USUAL:
    add_test(*pair)
