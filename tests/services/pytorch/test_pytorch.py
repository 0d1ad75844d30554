"""Real torch.distributed jobs over gloo, with real agents and a real analyzer."""

import json
import signal
import subprocess
import sys
import time
from pathlib import Path

from harness import BIN, SERVICES, ServiceTest, fetch, fetch_json

ANALYZER = "http://127.0.0.1:9470"
RANKS = 4
HANG_AFTER_S = 15
# On a busy machine, loading and unloading PyTorch takes minutes.
STARTUP_S = 300


class PyTorch(ServiceTest):
    def start_rank(self, rank, *options):
        script = Path(__file__).with_name("job.py")
        process = self.start(f"rank-{rank}", SERVICES / "pytorch/bin/python", script, self.dir, rank, RANKS, *options)
        self.addCleanup(process.send_signal, signal.SIGCONT)
        return process

    def wait_for_exit(self, ranks):
        self.wait_for("the job to end", lambda: all(rank.poll() is not None for rank in ranks), STARTUP_S)
        self.assertEqual([rank.returncode for rank in ranks], [0] * RANKS)

    def start_laggard(self):
        """Detection keeps its defaults. Only recovery, the hang's wait and the judging are quicker."""
        config = self.dir / "laggard.toml"
        config.write_text(f"[detect]\nhang_after_s = {HANG_AFTER_S}\nrecovery_s = 10\ninterval_s = 2\n")
        serve = ["serve", "--listen", "127.0.0.1:9470", "--data-dir", self.dir / "data", "--config", config]
        self.start("analyzer", BIN / "laggard", *serve)
        self.wait_for("the analyzer", lambda: fetch(f"{ANALYZER}/healthz"))
        for rank in range(RANKS):
            socket = self.dir / f"{rank}.sock"
            options = ["--host", f"node-{rank}", "--listen", "127.0.0.1:0", "--timings-socket", socket]
            self.start(f"agent-{rank}", BIN / "laggard-agent", "--analyzer", ANALYZER, *options)
            self.wait_for("an agent's socket", socket.exists)

    def job(self, may_accuse=()):
        """The job as it is judged now. A wrong accusation at any look fails the test."""
        jobs = [job for job in fetch_json(f"{ANALYZER}/api/v1/jobs")["jobs"] if job["id"] == "live"]
        for job in jobs:
            self.assertLessEqual({suspect["host"] for suspect in job["suspects"]}, set(may_accuse), job)
        return jobs[0] if jobs else None

    def wait_for_verdict(self, verdicts, seconds, may_accuse=()):
        started = time.monotonic()

        def probe():
            job = self.job(may_accuse)
            if job is None or job["verdict"] not in verdicts:
                raise OSError(f"the job is {job}")
            return job

        job = self.wait_for(" or ".join(verdicts), probe, seconds)
        print(f"{job['verdict']} after {time.monotonic() - started:.0f} s: {job['summary']}", file=sys.stderr)
        return job

    def test_a_slow_rank_is_named_and_cleared_and_a_stopped_one_hangs_the_job(self):
        self.start_laggard()
        ranks = [self.start_rank(rank, "--socket", self.dir / f"{rank}.sock") for rank in range(RANKS)]
        # On a busy machine the ranks are late by turns, which is rightly called the workload's doing.
        no_fault = ["healthy", "workload"]
        self.wait_for_verdict(no_fault, STARTUP_S)

        (self.dir / "slow-2").write_text("1.3")
        job = self.wait_for_verdict(["straggler"], 30, may_accuse=["node-2"])
        (suspect,) = job["suspects"]
        self.assertEqual((suspect["host"], suspect["ranks"]), ("node-2", [2]))
        self.assertAlmostEqual(suspect["job_slowdown"], 0.3, delta=0.15)
        self.assertEqual(suspect["proposed_report"]["faultReasons"][0]["behavior"], "PERFORMANCE")

        (self.dir / "slow-2").unlink()
        self.wait_for_verdict(no_fault, 60, may_accuse=["node-2"])

        (self.dir / "stop-1").touch()
        job = self.wait_for_verdict(["hung"], HANG_AFTER_S + 30)
        self.assertEqual([(missing["host"], missing["rank"]) for missing in job["missing_ranks"]], [("node-1", 1)])

        ranks[1].send_signal(signal.SIGCONT)
        self.wait_for_verdict(no_fault, 30)
        (self.dir / "finish").touch()
        self.wait_for_exit(ranks)
        until = time.monotonic() + HANG_AFTER_S + 8
        while time.monotonic() < until:
            self.assertNotEqual((self.job() or {}).get("verdict"), "hung", "a finished job is not hung")
            time.sleep(0.5)

    def test_profiler_traces_name_the_slow_rank(self):
        (self.dir / "slow-3").write_text("1.3")
        self.wait_for_exit([self.start_rank(rank, "--trace", 30) for rank in range(RANKS)])
        answer = subprocess.check_output([BIN / "laggard", "analyze", "--json", self.dir / "traces"])
        (job,) = json.loads(answer)["jobs"]
        self.assertEqual([suspect["ranks"] for suspect in job["suspects"]], [[3]], job)

    def test_flight_recorder_dumps_name_the_rank_at_the_root_of_a_time_out(self):
        script = Path(__file__).with_name("hang.py")
        line = next(n for n, text in enumerate(script.read_text().splitlines(), 1) if "group=pair" in text)
        for fault, words in [("stays-away", "rank 3 never arrived"), ("dies", "rank 3 left no dump")]:
            folder = self.dir / fault
            folder.mkdir()
            python = SERVICES / "pytorch/bin/python"
            self.wait_for_exit([self.start(f"rank-{n}", python, script, folder, n, fault) for n in range(RANKS)])
            for pattern in ["trace_*", "trace_*.json"]:
                answer = subprocess.check_output([BIN / "laggard", "analyze", "--json", *folder.glob(pattern)])
                (job,) = json.loads(answer)["jobs"]
                self.assertEqual((job["verdict"], [it["rank"] for it in job["missing_ranks"]]), ("hung", [3]), job)
                self.assertIn(words, job["summary"])
                sources = [call.get("source") for call in job["stuck_in"]]
                self.assertEqual(f"{script}:{line}" in sources, pattern == "trace_*", job)
