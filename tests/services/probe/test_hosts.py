"""The real probe on real PyTorch, on hosts that are network namespaces with capped processors and links.

LAGGARD_HEALTHY_RUNS repeats the run on sound hosts.
"""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from harness import BIN, ROOT, ServiceTest
from probe.machines import ENVIRONMENT, LINK_MBIT, PYTHON, Machine, Network, Processor

# Eight of these leave the two cores some room.
SHARE = 0.2
SOME_NAMED, SOME_UNKNOWN = 3, 4


class Probed(ServiceTest):
    def build(self, count=8, share=SHARE, rails=1):
        network = Network(self, rails)
        self.machines = [Machine(network, number, share) for number in range(count)]
        return self.machines

    def launch(self, name, *command, env=None):
        """Its output goes to NAME.out, and its progress to NAME.log."""
        redirect = ["sh", "-c", 'exec "$@" >"$0"', self.dir / f"{name}.out"]
        own = {**ENVIRONMENT, "XDG_STATE_HOME": str(self.dir / "state"), **(env or {})}
        process = self.start(name, *redirect, *command, env=own)
        self.addCleanup(process.kill)
        return process

    def probe(self):
        hosts = ",".join(f"{machine.name}={machine.address}" for machine in self.machines)
        command = [BIN / "laggard", "probe", "--json", "--hosts", hosts, "--host"]
        self.began = time.monotonic()
        self.processes = [self.launch(it.name, *it.enter, *command, it.name) for it in self.machines]

    def outcome(self, leader=0):
        """The exit code, the hosts to exclude, and each host's result."""
        code = self.processes[leader].wait(300)
        document = json.loads((self.dir / f"node{leader}.out").read_text())
        hosts = {result["host"]: result for result in document["hosts"]}
        findings = {name: result["findings"] for name, result in hosts.items() if result["findings"]}
        print(f"{time.monotonic() - self.began:.0f} s, exit {code}: {findings}", file=sys.stderr)
        return code, document["exclude"], hosts

    def await_step(self, name, leader=0):
        log = self.dir / f"node{leader}.log"
        self.wait_for(f"the step {name}", lambda: f"{name}, round" in log.read_text(), 120)

    @staticmethod
    def slow(result):
        """The shortfall of each slow test and device."""
        return {(it["test"], it["device"]): it["shortfall"] for it in result["measurements"] if it["outcome"] == "slow"}


class EightHosts(Probed):
    def expect_slow_processor(self, result):
        self.assertAlmostEqual(self.slow(result)["matmul", 0], 0.2, delta=0.06)

    def expect_slow_link(self, result):
        self.assertEqual(self.slow(result).keys(), {("link", 0)})
        self.assertAlmostEqual(self.slow(result)["link", 0], 0.5, delta=0.1)

    def test_a_processor_that_is_capped_20_percent_lower_is_named(self):
        self.build()[3].processor.cap(0.8 * SHARE)
        self.probe()
        code, excluded, hosts = self.outcome()
        self.assertEqual((code, excluded), (SOME_NAMED, "node3"))
        self.expect_slow_processor(hosts["node3"])
        self.assertEqual([process.wait(30) for process in self.processes[1:]], [0] * 7)

    def test_a_link_with_half_the_rate_is_named_and_its_partners_are_not(self):
        self.build()[0].limit(0, LINK_MBIT / 2)
        self.probe()
        code, excluded, hosts = self.outcome()
        self.assertEqual((code, excluded), (SOME_NAMED, "node0"))
        self.expect_slow_link(hosts["node0"])

    def test_both_are_named_at_once(self):
        machines = self.build()
        machines[4].processor.cap(0.8 * SHARE)
        machines[5].limit(0, LINK_MBIT / 2)
        self.probe()
        code, excluded, hosts = self.outcome()
        self.assertEqual((code, excluded), (SOME_NAMED, "node[4-5]"))
        self.expect_slow_processor(hosts["node4"])
        self.expect_slow_link(hosts["node5"])

    def test_hosts_that_hang_or_crash_are_named_and_the_rest_finish_without_their_leader(self):
        machines = self.build()
        self.probe()
        self.await_step("to_device")
        # The last process to start is the one that has the device.
        os.kill(machines[3].processor.processes()[-1], signal.SIGSTOP)
        os.kill(machines[6].processor.processes()[-1], signal.SIGKILL)
        self.await_step("link")
        for pid in machines[0].processor.processes():
            os.kill(pid, signal.SIGSTOP)
        code, excluded, hosts = self.outcome(leader=1)
        self.assertEqual((code, excluded), (SOME_NAMED, "node0,node3,node6"))
        troubles = {name: result["trouble"] for name, result in hosts.items() if result["trouble"]}
        self.assertEqual(troubles, {"node0": "absent", "node3": "hung", "node6": "crashed"})
        for name in hosts.keys() - troubles.keys():
            self.assertLessEqual({"matmul", "link"}, {it["test"] for it in hosts[name]["measurements"]})

    def test_sound_hosts_are_not_named(self):
        self.build()
        for number in range(int(os.environ.get("LAGGARD_HEALTHY_RUNS", "1"))):
            self.probe()
            code, excluded, hosts = self.outcome()
            self.assertEqual(excluded, "")
            self.assertIn(code, [0, SOME_UNKNOWN])
            passed = [result["result"] for result in hosts.values()].count("pass")
            print(f"{passed} passed", file=sys.stderr)
            # Later runs are also held against earlier ones, and a shared machine's own speed drifts.
            if number == 0:
                self.assertGreaterEqual(passed, 5)
            self.assertEqual([process.wait(30) for process in self.processes[1:]], [0] * 7)


class OtherWays(Probed):
    def test_under_torchrun_a_slow_rail_is_resolved_into_its_port(self):
        machines = self.build(count=3, share=0.28, rails=2)
        # On two cores, the devices would get unequal parts of their host's share, and of the caches.
        for machine in machines:
            machine.enter += ["taskset", "--cpu-list", max(os.sched_getaffinity(0))]
        machines[2].limit(1, LINK_MBIT / 2)
        torchrun = [PYTHON, "-m", "torch.distributed.run", "--nnodes=3", "--nproc-per-node=2", "--no-python"]
        torchrun += [f"--master-addr={machines[0].address}"]
        processes = [
            self.launch(
                it.name,
                *[*it.enter, *torchrun, f"--node-rank={it.number}", BIN / "laggard", "probe", "--host", it.name],
                env={"GLOO_SOCKET_IFNAME": "rail0,rail1"},
            )
            for it in machines
        ]
        self.assertNotEqual(processes[0].wait(300), 0)
        table = (self.dir / "node0.out").read_text()
        print(table, file=sys.stderr)
        self.assertRegex(table, r"\nnode2 +slow( +[\d.]+ \w+/s){6}\n")
        self.assertRegex(table, r"\nnode2: The link of CPU 1, port rail1, is [45]\d% slow")
        self.assertIn("sbatch --exclude='node2'", table)

    def alone(self, *options, enter=(), env=None):
        code = self.launch("alone", *enter, BIN / "laggard", "probe", "--json", *options, env=env).wait(300)
        (result,) = json.loads((self.dir / "alone.out").read_text())["hosts"]
        return code, result

    def beside_a_control(self, processor):
        """As `alone`, and the machine's own speed meanwhile: a shared one drifts by a tenth between two runs."""
        pinned = ["taskset", "--cpu-list", max(os.sched_getaffinity(0))]
        command = [*Processor(self, 0.3).enter, *pinned, BIN / "laggard", "probe", "--json", "--host=control"]
        control = self.launch("control", *command, env={"XDG_STATE_HOME": str(self.dir / "control")})
        code, result = self.alone(enter=[*processor.enter, *pinned])
        control.wait(300)
        (steady,) = json.loads((self.dir / "control.out").read_text())["hosts"]
        (speed,) = (it["rate"]["per_s"] for it in steady["measurements"] if it["test"] == "matmul")
        return code, result, speed

    def test_alone_it_is_judged_by_its_own_earlier_results(self):
        # With the control it leaves a third of their core free, or it might not get all of its share.
        share = 0.35
        processor = Processor(self, share)
        code, first, speed_before = self.beside_a_control(processor)
        self.assertEqual((code, first["result"]), (SOME_UNKNOWN, "unknown"))
        # Two are needed to name it, and a copy saves half a minute.
        (kept,) = (self.dir / "state").rglob("*.json")
        kept.with_name("0.json").write_text(kept.read_text())
        processor.cap(0.7 * share)
        code, second, speed_after = self.beside_a_control(processor)
        self.assertEqual(code, SOME_NAMED)
        shortfall, drift = self.slow(second)["matmul", 0], speed_after / speed_before
        print(f"{shortfall:.3f} slower, on a machine at {drift:.3f} of its earlier speed", file=sys.stderr)
        self.assertAlmostEqual(shortfall, 1 - 0.7 * drift, delta=0.08)

    def test_it_refuses_a_gpu_with_a_job_and_a_pytorch_that_sees_no_gpu(self):
        source = ROOT / "agent/tests/c/fake_nvml.c"
        subprocess.run(["cc", "-shared", "-fPIC", "-pthread", "-o", self.dir / "libnvidia-ml.so.1", source], check=True)
        env = {"LD_LIBRARY_PATH": str(self.dir), "FAKE_NVML_SCRIPT": str(self.dir / "gpus")}
        (self.dir / "gpus").write_text(f"* count 2\n* utilization 0\n1 pids {os.getpid()}\n")
        code, result = self.alone("--cpu", env=env)
        self.assertEqual((code, result["trouble"], result["measurements"]), (SOME_UNKNOWN, "busy", []))
        self.assertRegex(result["findings"][0], r"because GPU-\S*1 has a job on it")
        # A job in another container shows no process, and here works for under a quarter of each step.
        (self.dir / "gpus").write_text("* utilization wave 100 0 0.9 0.23\n")
        self.assertEqual([self.alone("--cpu", env=env)[1]["trouble"] for _ in range(2)], ["busy"] * 2)
        self.assertIn("sees none", self.alone(env=env)[1]["findings"][0])

    def test_a_python_without_pytorch_is_told_and_no_host_is_named(self):
        python = self.dir / "bare/bin/python"
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", python.parents[1]], check=True)
        code, result = self.alone("--python", python)
        self.assertEqual((code, result["is_named"]), (SOME_UNKNOWN, False))
        self.assertIn(f"{python} cannot load PyTorch", result["findings"][0])

    def test_the_loads_find_wrong_results_and_a_gpus_port(self):
        script = Path(__file__).with_name("scenes.py")
        env = {**os.environ, **ENVIRONMENT, "PYTHONPATH": str(ROOT / "python")}
        subprocess.run([PYTHON, script, self.dir], env=env, check=True)
