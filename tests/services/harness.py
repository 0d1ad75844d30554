"""What the service tests share: processes that end with the test, waiting, and HTTP on loopback."""

import json
import os
import shutil
import subprocess
import tempfile
import time
import unittest
import urllib.request
from pathlib import Path

BIN = Path(os.environ["LAGGARD_BIN"])
SERVICES = Path(os.environ["LAGGARD_SERVICES"])
ROOT = Path(__file__).resolve().parents[2]

_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def fetch(url, body=None, headers=None, method=None):
    """The text of a reply. A `body` is sent as JSON."""
    data = None if body is None else json.dumps(body).encode()
    headers = {"Content-Type": "application/json", **(headers or {})}
    with _opener.open(urllib.request.Request(url, data, headers, method=method), timeout=10) as reply:
        return reply.read().decode()


def fetch_json(url, body=None, headers=None, method=None):
    return json.loads(fetch(url, body, headers, method))


class ServiceTest(unittest.TestCase):
    """Gives each test a scratch folder, `self.dir`, and shows the logs in it when a wait fails."""

    def setUp(self):
        self.dir = Path(tempfile.mkdtemp(prefix="laggard-"))
        self.dir.chmod(0o755)
        self.addCleanup(shutil.rmtree, self.dir, ignore_errors=True)

    def start(self, name, *command, env=None, **options):
        """Starts a process that logs to NAME.log. Processes are ended in reverse order."""
        with open(self.dir / f"{name}.log", "ab") as log:
            process = subprocess.Popen(
                [str(word) for word in command],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={**os.environ, **(env or {})},
                **options,
            )
        self.addCleanup(self.stop, process)
        return process

    @staticmethod
    def stop(process):
        process.terminate()
        try:
            process.wait(10)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()

    def wait_for(self, what, probe, seconds=60):
        """Calls `probe` until it gives something true, and returns that."""
        deadline = time.monotonic() + seconds
        while True:
            try:
                seen = probe()
            except (OSError, subprocess.CalledProcessError) as error:
                seen = error
            else:
                if seen:
                    return seen
            if time.monotonic() > deadline:
                logs = (f"--- {log.name}\n{log.read_text(errors='replace')[-3000:]}" for log in self.dir.glob("*.log"))
                # Last, where output that is cut short still has it.
                self.fail("\n".join([what, *logs, f"waited {seconds} s for {what}; last saw {seen!r}"]))
            time.sleep(0.2)
