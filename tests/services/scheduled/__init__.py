"""What the tests of Kubernetes, HTCondor and AWS Batch share: real agents, a real analyzer and a simulated job."""

import shutil
import subprocess
from pathlib import Path

from harness import BIN, ROOT, ServiceTest, fetch, fetch_json

from .fabric import Fabric

ANALYZER = "http://127.0.0.1:9470"
SLOW = 1.5
QUICK = """
[detect]
window_s = 30
interval_s = 0.5
stale_after_s = 4
min_evidence_s = 2
recovery_s = 3

[cases]
mode = "auto"
retry_s = 0.25
max_tries = 20
settle_s = 1
measure_s = 6
close_after_s = 600
"""


class SchedulerTest(ServiceTest):
    def setUp(self):
        super().setUp()
        self.fabric = Fabric()
        self.addCleanup(self.fabric.close)
        shutil.copy(Path(__file__).with_name("rank.py"), self.dir)
        (self.dir / "sysfs").mkdir()
        self.token = None

    def rank_arguments(self, group, size):
        """For `python3`. The rank also needs the variables MACHINE and RANK."""
        return ["-S", f"{self.dir}/rank.py", str(self.dir), str(self.fabric.port), group, str(size)]

    def start_analyzer(self, tables, env=None):
        config = self.dir / "laggard.toml"
        config.write_text(QUICK + tables)
        serve = ["serve", "--listen", "127.0.0.1:9470", "--data-dir", self.dir / "data", "--config", config]
        process = self.start("analyzer", BIN / "laggard", *serve, env=env)
        self.wait_for("the analyzer", lambda: fetch(f"{ANALYZER}/healthz"))
        self.token = (self.dir / "data/operator.token").read_text().split()[0]
        return process

    def start_agent(self, host, *options, gpu=False, env=None):
        """With `gpu`, the host has stand-in GPUs for `run_on_gpus`."""
        socket, library = self.dir / f"{host}.sock", self.dir / "libnvidia-ml.so.1"
        if gpu and not library.exists():
            source = ROOT / "agent/tests/c/fake_nvml.c"
            subprocess.run(["cc", "-shared", "-fPIC", "-pthread", "-o", library, source], check=True)
        self.run_on_gpus(host, [])
        self.start(
            f"agent-{host}",
            BIN / "laggard-agent",
            *["--analyzer", ANALYZER, "--host", host, "--listen", "127.0.0.1:0", "--timings-socket", socket],
            *["--report-interval", 1, "--sysfs", self.dir / "sysfs", *options],
            *["--nvml-library", library if gpu else self.dir / "no-driver"],
            env={"FAKE_NVML_SCRIPT": str(self.dir / f"{host}.nvml"), **(env or {})},
        )
        self.wait_for("an agent's socket", socket.exists)

    def run_on_gpus(self, host, pids):
        lines = ["* count 2", f"* uuid GPU-{host}", *(f"{gpu} pids {pid}" for gpu, pid in enumerate(pids))]
        (self.dir / "nvml.new").write_text("\n".join(lines) + "\n")
        (self.dir / "nvml.new").replace(self.dir / f"{host}.nvml")

    def jobs(self):
        """What the analyzer sees, by id and attempt."""
        return {(job["id"], job["attempt"]): job for job in fetch_json(f"{ANALYZER}/api/v1/jobs")["jobs"]}

    def cases(self):
        return fetch_json(f"{ANALYZER}/api/v1/cases?all=true")["cases"]

    def wait_for_case(self, what, host, holds, seconds=90):
        """Waits until the host's case passes `holds`. A case about any other host fails the test."""

        def probe():
            cases = self.cases()
            self.assertEqual([case for case in cases if case["host"] != host], [])
            if not cases or not holds(cases[0]):
                raise OSError(f"the case is {cases}, and the jobs are {self.jobs()}")
            return cases[0]

        return self.wait_for(what, probe, seconds)

    def wait_for_suspect(self, host):
        return self.wait_for_case("the scheduler to agree", host, lambda case: case["scheduler_agrees"])

    def wait_for_problem(self, host, text):
        def shown(case):
            return case["problem"] and text in case["problem"]["reason"]

        return self.wait_for_case(f"the problem {text!r}", host, shown)

    def wait_for_outcome(self, host, state):
        case = self.wait_for_case("the test's outcome", host, lambda case: case["state"] != "testing")
        self.assertEqual(case["state"], state, case)
        return case

    def order(self, case, action, **order):
        url = f"{ANALYZER}/api/v1/cases/{case['id']}/{action}"
        return fetch_json(url, order, {"Authorization": f"Bearer {self.token}"})

    @staticmethod
    def plan(case):
        """How the scheduler would move the case's job."""
        return fetch_json(f"{ANALYZER}/api/v1/cases/{case['id']}/preview?plan=true")["plan"]

    def expect_manual_step(self, case, reason, step):
        """Asks for a test, which must leave the case as it was and tell a person what to do."""
        self.order(case, "test")
        case = self.wait_for_outcome(case["host"], "suspected")
        self.assertIn(reason, case["problem"]["reason"])
        self.assertIn(step, case["problem"]["manual_step"])
        self.assertFalse(case["cordoned"])

    def expect_to_need_a_person(self, host, job):
        """A report that `auto` mode would send is stopped by a job that only the scheduler knows of."""
        self.wait_for_problem(host, f"job {job} runs on {host}, so a person must decide")

    def dismiss(self, case):
        self.order(case, "dismiss")
        self.wait_for_case("the cordon to be lifted", case["host"], lambda case: not case["cordoned"])
