"""The real plugin under a stand-in for NCCL, and other plugins' files, with real agents and a real analyzer."""

import signal
import subprocess
import sys
import time
from pathlib import Path

from harness import BIN, ROOT, SERVICES, ServiceTest, fetch, fetch_json

ANALYZER = "http://127.0.0.1:9470"
HOSTS = 4


class Nccl(ServiceTest):
    def setUp(self):
        super().setUp()
        source = ROOT / "agent/tests/c/fake_nccl.c"
        subprocess.run(["cc", "-O1", "-pthread", source, "-o", self.dir / "nccl", "-ldl"], check=True)
        for host in range(HOSTS):
            folder = self.dir / str(host)
            (folder / "files").mkdir(parents=True)
            options = ["--host", f"node-{host}", "--listen", "127.0.0.1:0", "--report-interval", 2]
            options += ["--timings-socket", folder / "socket", "--follow", folder / "files"]
            options += ["--sysfs", folder, "--nvml-library", folder / "absent"]
            self.start(f"agent-{host}", BIN / "laggard-agent", "--analyzer", ANALYZER, *options)
            self.wait_for("an agent's socket", (folder / "socket").exists)

    def start_analyzer(self, settings=""):
        config = self.dir / "laggard.toml"
        config.write_text(f"[detect]\ninterval_s = 1\n{settings}")
        options = ["--listen", "127.0.0.1:9470", "--data-dir", self.dir / "data", "--config", config]
        analyzer = self.start("analyzer", BIN / "laggard", "serve", *options)
        self.wait_for("the analyzer", lambda: fetch(f"{ANALYZER}/healthz"))
        return analyzer

    def start_job(self, job, command):
        """Starts one rank on each host, with the command that `command` gives for it."""
        ranks = []
        for rank in range(HOSTS):
            environment = {
                "SLURM_JOB_ID": job,
                "RANK": str(rank),
                "NCCL_PROFILER_PLUGIN": str(BIN / "libnccl_profiler_laggard.so"),
                "LAGGARD_NCCL_KERNEL_EVENTS": "1",
                "LAGGARD_TIMINGS_SOCKET": str(self.dir / f"{rank}/socket"),
            }
            ranks.append(self.start(f"{job}-{rank}", *command(rank), env=environment))
            self.addCleanup(ranks[-1].kill)
        return ranks

    def start_plugin_job(self, slow, start_s, seconds, stuck):
        """Even ranks use version 4 of the interface, and odd ones version 5."""
        timeline = [HOSTS, slow, start_s, seconds, stuck]
        return self.start_job("plugin", lambda rank: [self.dir / "nccl", 4 + rank % 2, "rank", rank, *timeline])

    def start_logging_job(self, plugin, slow):
        script, start_s = Path(__file__).with_name("other_plugin.py"), int(time.time()) + 1

        def command(rank):
            return [sys.executable, script, plugin, self.dir / f"{rank}/files/{plugin}.log", rank, HOSTS, slow, start_s]

        return self.start_job(plugin, command)

    def jobs(self):
        return {job["id"]: job for job in fetch_json(f"{ANALYZER}/api/v1/jobs")["jobs"]}

    def wait_for_suspects(self, slow, seconds):
        """Waits until each job's slow rank is named. Any other suspect fails the test."""

        def probe():
            jobs = self.jobs()
            for job, rank in slow.items():
                named = [(suspect["host"], suspect["ranks"]) for suspect in jobs.get(job, {}).get("suspects", [])]
                if not named:
                    raise OSError(f"{job} is {jobs.get(job)}")
                self.assertEqual(named, [(f"node-{rank}", [rank])], jobs[job])
            return True

        self.wait_for("the suspects", probe, seconds)

    def test_each_source_names_its_slow_host_and_again_from_resent_reports_alone(self):
        analyzer = self.start_analyzer()
        slow = {"plugin": 2, "inspector": 1, "comma": 3}
        ranks = self.start_plugin_job(slow["plugin"], time.time(), 600, -1)
        for plugin in ["inspector", "comma"]:
            ranks += self.start_logging_job(plugin, slow[plugin])
        self.wait_for_suspects(slow, 90)

        analyzer.kill()
        analyzer.wait()
        for rank in ranks:
            rank.send_signal(signal.SIGSTOP)
        self.start_analyzer()
        self.wait_for_suspects(slow, 30)

    def test_the_plugin_works_under_the_oldest_glibc_that_nccl_runs_on(self):
        prefix = SERVICES / "old-glibc"
        (root,) = prefix.glob("*-conda-linux-gnu/sysroot")
        (loader,) = root.glob("lib64/ld-2.17.so")
        build = [f"--sysroot={root}", f"-B{root}/usr/lib64", f"-L{root}/usr/lib64", f"-L{root}/lib64"]
        build += [f"-Wl,--dynamic-linker={loader}", f"-Wl,--disable-new-dtags,-rpath={root}/lib64:{prefix}/lib"]
        source = ROOT / "agent/tests/c/fake_nccl.c"
        subprocess.run(["cc", "-O1", "-pthread", *build, source, "-o", self.dir / "nccl", "-ldl"], check=True)
        self.start_analyzer()
        ranks = self.start_plugin_job(2, time.time() - 20, 600, -1)
        self.wait_for_suspects({"plugin": 2}, 60)
        self.assertIn("libc-2.17.so", Path(f"/proc/{ranks[0].pid}/maps").read_text())

    def test_the_rank_that_never_arrives_is_named_and_no_host_is_accused(self):
        self.start_analyzer("hang_after_s = 10")
        self.start_plugin_job(-1, time.time() - 8, 12, 1)
        job = self.wait_for("the hang", lambda: next((j for j in self.jobs().values() if j["verdict"] == "hung"), None))
        self.assertEqual([(missing["host"], missing["rank"]) for missing in job["missing_ranks"]], [("node-1", 1)])
        self.assertEqual(job["suspects"], [])
