"""Real analyzers and agents with short waits, for the tests of cases."""

import itertools
import json
import subprocess
import sys
from pathlib import Path

from harness import BIN, ServiceTest, fetch, fetch_json
from slurm.compute import Compute

DETECT = {"window_s": 90, "interval_s": 1, "stale_after_s": 8, "min_evidence_s": 4, "recovery_s": 5}
CASES = {"settle_s": 2, "measure_s": 10, "retry_s": 0.2}
_ports = itertools.count(20_000)


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {toml(item)}" for key, item in value.items()) + "}"
    return json.dumps(value, default=str)


def shared(cls):
    """A scratch folder and processes that last for all the tests of a class."""
    rig = ServiceTest()
    rig.setUp()
    cls.addClassCleanup(rig.doCleanups)
    return rig


def report_is(status):
    return lambda case: (case["report"] or {}).get("status") == status


class Analyzer:
    """`laggard serve`, which files at a mock. The keywords are settings of `[cases]`."""

    def __init__(self, test, name, compute=None, /, env=None, google=None, detect=None, **cases):
        self.test, self.name, self.compute = test, name, compute or Compute(test)
        self.data, self.config = test.dir / name, test.dir / f"{name}.toml"
        self.url = f"http://127.0.0.1:{next(_ports)}"
        self.env = {"GCE_METADATA_HOST": self.compute.address, **(env or {})}
        endpoint = f"http://{self.compute.address}"
        place = {"project": "test-project", "zones": ["test-zone"], "endpoint": endpoint}
        google = {**place, "credentials": {"metadata-server": endpoint}, **(google or {})}
        self.detect_settings = {**DETECT, **(detect or {})}
        self.access_settings = {}
        self.cases_settings = {**CASES, "compute_engine": google, **cases}

    def launch(self, *wrapper):
        tables = {"access": self.access_settings, "detect": self.detect_settings, "cases": self.cases_settings}
        self.config.write_text("".join(f"{name} = {toml(table)}\n" for name, table in tables.items()))
        options = ["--config", self.config, "--data-dir", self.data, "--listen", self.url.removeprefix("http://")]
        self.process = self.test.start(self.name, *wrapper, BIN / "laggard", "serve", *options, env=self.env)

    def start(self, *wrapper):
        self.launch(*wrapper)
        self.test.wait_for(self.name, lambda: fetch(f"{self.url}/healthz"))
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()
        return True

    def stop(self):
        self.test.stop(self.process)

    def get(self, path):
        return fetch_json(f"{self.url}/api/v1/{path}")

    def try_command(self, *words, token=True):
        access = ["--token-file", self.data / "operator.token"] if token else []
        command = [BIN / "laggard", "--analyzer", self.url, *access, *words]
        return subprocess.run([str(word) for word in command], capture_output=True, text=True, check=False)

    def command(self, *words):
        done = self.try_command("--json", *words)
        self.test.assertEqual(done.returncode, 0, f"{words}: {done.stderr}")
        return json.loads(done.stdout)

    def cases(self):
        return self.get("cases?all=true")["cases"][::-1]

    def until(self, path, condition, seconds=120):
        """Waits until what a route gives meets a condition, and returns that."""

        def probe():
            seen = self.get(path)
            if not condition(seen):
                raise OSError(json.dumps({**seen, "snapshot": None})[:8000])
            return seen

        return self.test.wait_for(f"{path} of {self.name}", probe, seconds)

    def case(self, number, condition=bool, seconds=120):
        return self.until(f"cases/{number}", condition, seconds)


def start_agents(test, hosts, analyzers, nvml="/dev/null", options=()):
    """Each has the socket HOST.sock, and plays the script HOST.nvml if it is given the fake NVML."""
    (test.dir / "sysfs").mkdir(exist_ok=True)
    interval_s = analyzers[0].detect_settings["interval_s"]
    common = ["--analyzer", ",".join(analyzer.url for analyzer in analyzers), "--report-interval", interval_s]
    common += ["--listen", "127.0.0.1:0", "--sysfs", test.dir / "sysfs", "--nvml-library", nvml, *options]
    for host in hosts:
        own = ["--host", host, "--timings-socket", test.dir / f"{host}.sock"]
        script = {"FAKE_NVML_SCRIPT": str(test.dir / f"{host}.nvml")}
        test.start("agents", BIN / "laggard-agent", *common, *own, env=script)
    test.wait_for("the agents", lambda: all((test.dir / f"{host}.sock").exists() for host in hosts))


class Fleet:
    """Simulated jobs on real agents, with no scheduler. Job N is slow on the host bad-N."""

    def __init__(self, test, count, analyzers):
        self.test, self.bad = test, [f"bad-{number}" for number in range(count)]
        start_agents(test, ["good-0", "good-1", "good-2", "spare", *self.bad], analyzers)
        self.play(0, self.bad)

    def play(self, attempt, last_hosts):
        jobs = {number: ["good-0", "good-1", "good-2", host] for number, host in enumerate(last_hosts)}
        script = Path(__file__).with_name("player.py")
        self.player = self.test.start("player", sys.executable, script, self.test.dir, attempt, json.dumps(jobs))

    def move_by_hand(self):
        self.test.stop(self.player)
        self.play(1, ["spare"] * len(self.bad))
