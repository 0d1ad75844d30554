"""Hosts on one machine: each has a share of a processor in a cgroup, and may have a network namespace."""

import itertools
import os
import subprocess
import time
from pathlib import Path

from harness import SERVICES

PYTHON = os.environ.get("LAGGARD_PYTHON", SERVICES / "pytorch/bin/python")
ENVIRONMENT = {"LAGGARD_PYTHON": str(PYTHON), "OMP_NUM_THREADS": "1", "PYTHONPATH": ""}
# Short, so that a slice of a test spans many periods.
PERIOD_US = 10_000
LINK_MBIT = 40
OUTSIDE = "10.0.0.254"
_numbers = itertools.count()


def run(*command):
    subprocess.run([str(word) for word in command], check=True)


class Processor:
    """A new cgroup, which caps the processes that the test puts in it and touches no others."""

    def __init__(self, test, share):
        root = Path("/sys/fs/cgroup")
        self.is_v1 = (root / "cpu/cpu.cfs_quota_us").exists()
        self.folder = (root / "cpu" if self.is_v1 else root) / f"laggard-test-{os.getpid()}-{next(_numbers)}"
        self.folder.mkdir()
        test.addCleanup(self.remove)
        self.cap(share)
        #: The start of a command that runs in it.
        self.enter = ["sh", "-c", 'echo $$ >"$0" && exec "$@"', str(self.folder / "cgroup.procs")]

    def cap(self, share):
        quota_us = round(share * PERIOD_US)
        if self.is_v1:
            (self.folder / "cpu.cfs_period_us").write_text(str(PERIOD_US))
            (self.folder / "cpu.cfs_quota_us").write_text(str(quota_us))
        else:
            (self.folder / "cpu.max").write_text(f"{quota_us} {PERIOD_US}")

    def processes(self):
        return sorted(map(int, (self.folder / "cgroup.procs").read_text().split()))

    def remove(self):
        """It fails if a process has outlived its probe."""
        deadline = time.monotonic() + 20
        while self.processes() and time.monotonic() < deadline:
            time.sleep(0.1)
        self.folder.rmdir()


class Network:
    """A switch for each rail, in the test's own namespace, which has OUTSIDE on the first."""

    def __init__(self, test, rails=1):
        self.test, self.rails, self.number = test, rails, next(_numbers)
        for rail in range(rails):
            run("ip", "link", "add", "name", f"switch{rail}", "up", "type", "bridge")
            test.addCleanup(run, "ip", "link", "delete", f"switch{rail}")
        run("ip", "address", "add", f"{OUTSIDE}/24", "dev", "switch0")

    def namespace(self):
        """The start of a command that runs in a new one."""
        holder = self.test.start("namespace", "unshare", "--net", "sleep", "infinity")
        own, its = os.readlink("/proc/self/ns/net"), f"/proc/{holder.pid}/ns/net"
        while os.readlink(its) == own:
            time.sleep(0.01)
        return ["nsenter", f"--net={its}"]


class Machine:
    def __init__(self, network, number, share):
        self.network, self.number, self.name = network, number, f"node{number}"
        self.address = f"10.0.0.{number + 1}"
        self.processor, self.namespace = Processor(network.test, share), network.namespace()
        self.enter = [*self.processor.enter, *self.namespace]
        run(*self.namespace, "ip", "link", "set", "lo", "up")
        holder = self.namespace[1].split("/")[2]
        for rail in range(network.rails):
            cable = ["type", "veth", "peer", "name", f"rail{rail}", "netns", holder]
            run("ip", "link", "add", "name", self.socket(rail), "up", "master", f"switch{rail}", *cable)
            run(*self.namespace, "ip", "address", "add", f"10.0.{rail}.{number + 1}/24", "dev", f"rail{rail}")
            run(*self.namespace, "ip", "link", "set", f"rail{rail}", "up")
            self.limit(rail, LINK_MBIT)

    def socket(self, rail):
        return f"port{self.network.number}-{self.number}-{rail}"

    def limit(self, rail, mbit):
        """In both directions."""
        shape = ["root", "tbf", "rate", f"{mbit}mbit", "burst", "16kb", "latency", "200ms"]
        run(*self.namespace, "tc", "qdisc", "replace", "dev", f"rail{rail}", *shape)
        run("tc", "qdisc", "replace", "dev", self.socket(rail), *shape)
