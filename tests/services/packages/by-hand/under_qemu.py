"""The tests that `emulated` runs."""

import json
import os
import subprocess
import sys
import unittest
from pathlib import Path

from harness import BIN
from scheduled import SLOW, SchedulerTest

FILES = Path(os.environ["PACKAGE_FILES"])


class UnderQemu(SchedulerTest):
    def test_the_example_recording_names_its_slow_host(self):
        command = [BIN / "laggard", "analyze", "--json", FILES / "usr/share/doc/laggard/examples/slow-gpu"]
        (job,) = json.loads(subprocess.check_output(command))["jobs"]
        self.assertEqual([suspect["host"] for suspect in job["suspects"]], ["node-5"])

    def test_the_plugin_loads_with_every_symbol_resolved(self):
        plugin = FILES / "usr/lib/libnccl-profiler-laggard.so"
        qemu = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-E", f"LD_PRELOAD={plugin},LD_BIND_NOW=1"]
        done = subprocess.run([*qemu, FILES / "usr/bin/laggard-agent", "--version"], capture_output=True, check=True)
        self.assertEqual(done.stderr, b"")

    def test_four_agents_and_the_analyzer_open_a_case_on_the_slow_host(self):
        self.start_analyzer("")
        self.fabric.slowness["gpu2"] = SLOW
        for rank in range(4):
            self.start_agent(f"gpu{rank}")
            env = {"SLURM_JOB_ID": "4711", "RANK": str(rank), "MACHINE": f"gpu{rank}"}
            self.start("ranks", sys.executable, *self.rank_arguments("world", 4), env=env)
        self.assertEqual(self.wait_for_case("a case", "gpu2", bool, seconds=180)["job"]["id"], "4711")


if __name__ == "__main__":
    unittest.main()
