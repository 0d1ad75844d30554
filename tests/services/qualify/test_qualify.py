"""`tests/gpu/run` with real programs and PyTorch on gloo, and stand-ins for NVML, nvidia-smi and NCCL."""

import csv
import json
import os
import subprocess
import sys
import time
from pathlib import Path

from harness import BIN, ROOT, SERVICES, ServiceTest

sys.path.append(str(ROOT / "tests/gpu"))

import overhead
import plugin
import ring
from report import Report

GPU = """
* power wave 650000 150000 0.9 0.66
* utilization wave 100 0 0.9 0.66
* sm wave 80 0 0.9 0.66
* tensor wave 50 0 0.9 0.66
* throttle 4
* field_3 7
* field_161 2
"""


class Qualify(ServiceTest):
    def build(self, source, name, *options):
        command = ["cc", "-O1", "-pthread", *options, ROOT / "agent/tests/c" / source, "-o", self.dir / name, "-ldl"]
        subprocess.run(command, check=True)

    def qualify(self, *options, env=None):
        command = [ROOT / "tests/gpu/run", self.dir / "out", *options]
        code = subprocess.call(command, env={**os.environ, **(env or {})})
        checks = json.loads((self.dir / "out/report.json").read_text())["checks"]
        return code, {check["name"]: check for check in checks}

    def programs_with_an_idle_probe(self):
        """The scripted GPU trains whether or not a job runs, and the probe runs when none does."""
        folder = self.dir / "bin"
        folder.mkdir()
        for name in ["laggard-agent", "libnccl_profiler_laggard.so"]:
            (folder / name).symlink_to(BIN / name)
        (self.dir / "idle").write_text("* utilization 0\n")
        (folder / "laggard").write_text(f'#!/bin/sh\nFAKE_NVML_SCRIPT={self.dir}/idle exec {BIN}/laggard "$@"\n')
        (folder / "laggard").chmod(0o755)
        return folder

    def table(self, name):
        with open(self.dir / f"out/{name}.csv") as file:
            return list(csv.DictReader(file))

    def test_what_agrees_passes_what_differs_fails_and_the_rest_is_not_run(self):
        self.build("fake_nvml.c", "libnvidia-ml.so.1", "-shared", "-fPIC")
        (self.dir / "gpu").write_text(GPU)
        env = {"LD_LIBRARY_PATH": str(self.dir), "FAKE_NVML_SCRIPT": str(self.dir / "gpu")}
        env["PATH"] = f"{Path(__file__).parent}:{os.environ['PATH']}"
        options = ["--bin", self.programs_with_an_idle_probe(), "--python", SERVICES / "pytorch/bin/python"]
        code, checks = self.qualify(*options, "--rounds", "3", env=env)

        # A busy machine decides nothing about the overhead.
        for cost in map(checks.pop, ["overhead of the agent", "overhead of the hook"]):
            self.assertLess(cost["low"], cost["high"])
            self.assertEqual(cost["rounds"], 3)
        named = {
            status: {name.removeprefix("value ") for name, check in checks.items() if check["status"] == status}
            for status in ["passed", "failed", "not_run"]
        }
        self.assertEqual((code, named["failed"]), (1, {"temperature_celsius", "pcie_replays_total"}))
        agreeing = {"power_watts", "utilization_ratio", "sm_active_ratio", "sm_clock_hertz", "processes"}
        agreeing |= {"pcie_generation", "pcie_lanes", "ecc_errors_total corrected", "nvlink_errors_total replay"}
        agreeing |= {"throttle_reasons sw_power_cap", "throttle_reasons hw_slowdown"}
        agreeing |= {"throttled_seconds_total power_brake", "step time", "no suspect"}
        agreeing |= {"hook DDP", "hook eager rank 0", "hook eager rank 1", "probe"}
        self.assertEqual(named["passed"], agreeing)
        unable = {"tensor_active_ratio", "remapped_rows pending", "plugin graph", "plugin all_to_all rank 1"}
        self.assertLessEqual(unable | {"overhead of the agent and the plugin"}, named["not_run"])

        self.assertEqual({row["arm"] for row in self.table("steps")}, {"load", "off", "agent", "both"})
        self.assertEqual(len(self.table("calls")), 2 * 2 * 40)
        self.assertEqual({row["source"] for row in self.table("values")}, {"agent", "nvidia-smi"})
        replay = subprocess.check_output([BIN / "laggard", "analyze", "--json", self.dir / "out/gpu.csv"])
        self.assertAlmostEqual(json.loads(replay)["jobs"][0]["step_time_s"], 0.9, delta=0.05)

    def test_nothing_passes_without_pytorch(self):
        code, checks = self.qualify("--python", "false")
        self.assertEqual((code, {check["status"] for check in checks.values()}), (2, {"not_run"}))
        self.assertIn("PyTorch does not run here", checks["load"]["detail"])

    def ring_of(self, source, *arguments):
        self.build(source, "nccl")
        env = {"NCCL_PROFILER_PLUGIN": str(BIN / "libnccl_profiler_laggard.so")}
        with ring.listen(self.dir / "socket") as listener:
            command = [str(word) for word in [self.dir / "nccl", *arguments]]
            subprocess.run(command, env={**env, "LAGGARD_TIMINGS_SOCKET": str(self.dir / "socket")}, check=True)
            (self.dir / "socket").unlink()
            return ring.read(listener)

    def test_the_plugins_times_pass_only_if_all_are_there_and_right(self):
        # Rank 0 of 2 waits about 22 ms in each call, for the other and for the transfer.
        seen = self.ring_of("fake_nccl.c", 5, "rank", 0, 2, 1, time.time() - 2, 1, -1)
        size, calls = seen.all_reduces[0][0], len(seen.all_reduces)
        self.assertEqual(calls, 16)
        self.assertTrue(plugin.judge("eager", seen, size, [0.022] * calls)[0])
        self.assertFalse(plugin.judge("eager", seen, size, [0.04] * calls)[0])
        self.assertFalse(plugin.judge("graph", seen, size, [0.022] * (calls + 1))[0])
        declared = seen._replace(untimed=1)
        self.assertTrue(plugin.judge("graph", declared, size, [0.022] * (calls + 1))[0])
        self.assertFalse(plugin.judge("eager", declared, size, [0.022] * (calls + 1))[0])

    def test_the_plugins_own_word_on_its_times_is_read(self):
        self.assertGreater(self.ring_of("nccl_traps.c", 5, "self_send").untimed, 0)
        self.assertEqual(self.ring_of("nccl_traps.c", 4, "uneven", 0).off, "NCCL is 2.27")

    def test_an_overhead_passes_or_fails_only_if_its_whole_interval_does(self):
        report = Report(self.dir)
        for mean, spread in [(0.001, 0.0005), (0.01, 0.0005), (0.001, 0.02)]:
            overhead.judge(report, "cost", [1 + mean - spread, 1 + mean + spread] * 5)
        self.assertEqual([check["status"] for check in report.checks], ["passed", "failed", "not_run"])
