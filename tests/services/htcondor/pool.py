"""A real HTCondor pool in the chroot that `install` made: a manager with a schedd, and execute machines."""

import contextlib
import ctypes
import json
import os
import re
import signal
import socket
import subprocess

from harness import ROOT, SERVICES

CHROOT = SERVICES / "htcondor"
SCHEDD = "queue@cm.test"
TOOLS = ["condor_config_val", "condor_q", "condor_reconfig", "condor_status", "condor_vacate_job"]
CLONE_NEWNS = 0x20000
COMMON = """
RELEASE_DIR = /usr
LIBEXEC = /usr/libexec/condor
LOCAL_CONFIG_DIR =
LOCK = $(LOCAL_DIR)/lock
RUN = $(LOCAL_DIR)/run
NETWORK_INTERFACE = 127.0.0.1
BIND_ALL_INTERFACES = false
ENABLE_IPV6 = false
CONDOR_HOST = 127.0.0.1
COLLECTOR_HOST = 127.0.0.1:19618
USE_SHARED_PORT = false
CONDOR_DEVELOPERS = NONE
CONDOR_DEVELOPERS_COLLECTOR = NONE
ENABLE_KERNEL_TUNING = false
BASE_CGROUP =
DOCKER =
SINGULARITY =
ENABLE_URL_TRANSFERS = false
MOUNT_UNDER_SCRATCH =
MAIL = /bin/true
RUNBENCHMARKS = false
UID_DOMAIN = test
FILESYSTEM_DOMAIN = test
TRUST_UID_DOMAIN = true
SEC_DEFAULT_AUTHENTICATION_METHODS = FS
SEC_USE_FAMILY_SESSION = false
ALLOW_READ = *
ALLOW_WRITE = *
ALLOW_DAEMON = *
ALLOW_NEGOTIATOR = *
ALLOW_ADMINISTRATOR = condor@*, root@*
NEGOTIATOR_INTERVAL = 2
NEGOTIATOR_CYCLE_DELAY = 1
NEGOTIATOR_MIN_INTERVAL = 1
SCHEDD_INTERVAL = 2
SCHEDD_MIN_INTERVAL = 1
UPDATE_INTERVAL = 2
"""
MANAGER = f"""
DAEMON_LIST = MASTER, COLLECTOR, NEGOTIATOR, SCHEDD
SCHEDD_NAME = {SCHEDD}
"""
MACHINE = f"""
DAEMON_LIST = MASTER, STARTD
NUM_CPUS = 64
MEMORY = 8192
# The dedicated scheduler can lose a claim on a partitionable slot, so its nodes get a static one.
SLOT_TYPE_1_PARTITIONABLE = false
SLOT_TYPE_1 = cpus=1, memory=6144, disk=50%
NUM_SLOTS_TYPE_1 = 1
SLOT_TYPE_2 = cpus=63, memory=2048, disk=50%
NUM_SLOTS_TYPE_2 = 1
SLOT_TYPE_2_PARTITIONABLE = true
DedicatedScheduler = "DedicatedScheduler@{SCHEDD}"
STARTD_ATTRS = DedicatedScheduler
STARTER_JOB_ENVIRONMENT = "MACHINE=$(NETWORK_HOSTNAME)"
"""


def manual_settings():
    """What the manual tells an administrator to add: for the execute machines, then for the schedd."""
    return re.findall(r"```ini\n(.*?)```", (ROOT / "docs/htcondor.md").read_text(), re.DOTALL)


class Pool:
    def __init__(self, test, machines):
        self.test, self.dir = test, test.dir
        self._mount(machines)
        for_machines, for_schedd = manual_settings()
        self._start("cm.test", MANAGER + for_schedd)
        test.wait_for("the collector", lambda: socket.create_connection(("127.0.0.1", 19618)).close() or True)
        test.wait_for("the schedd", lambda: self.run("condor_status", "-schedd"))
        for name in machines:
            self._start(name, MACHINE + for_machines)
        # The manual's way to give a queue superuser a record in the schedd.
        self.run("condor_submit", "/dev/null", "executable=/bin/true", "hold=true", "-queue", "1", user="laggard")
        self.run("condor_rm", "laggard", user="laggard")
        (self.dir / "bin").mkdir()
        for tool in TOOLS:
            wrapper = " ".join(self.command(tool, user="laggard"))
            (self.dir / "bin" / tool).write_text(f'#!/bin/sh\nexec {wrapper} "$@"\n')
            (self.dir / "bin" / tool).chmod(0o755)
        test.wait_for("the machines", lambda: {ad["Machine"] for ad in self.ads("condor_status")} == set(machines))

    def _mount(self, machines):
        """The mounts are private to this process and its children, and go with them."""
        if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNS):
            raise OSError(ctypes.get_errno(), "unshare")
        names = " ".join(["cm.test", *machines, socket.gethostname(), "localhost"])
        (self.dir / "hosts").write_text("".join(f"127.0.0.1 {name}\n" for name in names.split()))
        (CHROOT / "etc/hosts").touch()
        for arguments in [
            ["--make-rprivate", "/"],
            ["-t", "proc", "proc", CHROOT / "proc"],
            ["-t", "tmpfs", "tmpfs", CHROOT / "tmp"],
            ["--mkdir", "--bind", self.dir, f"{CHROOT}{self.dir}"],
            ["--bind", self.dir / "hosts", CHROOT / "etc/hosts"],
            ["--bind", "/dev/null", CHROOT / "etc/resolv.conf"],
        ]:
            subprocess.run(["mount", *arguments], check=True)

    def _start(self, name, settings):
        home = self.dir / name
        for folder in ["log", "spool", "execute", "lock", "run"]:
            (home / folder).mkdir(parents=True)
        (home / "config").write_text(f"LOCAL_DIR = {home}\nNETWORK_HOSTNAME = {name}\n{COMMON}{settings}")
        subprocess.run(["chroot", CHROOT, "chown", "-R", "condor:", home], check=True)
        for daemon in ["Sched", "Shadow"] if name == "cm.test" else ["Start"]:
            (home / f"log/{daemon}Log").touch()
            os.chown(home / f"log/{daemon}Log", home.stat().st_uid, -1)
            (self.dir / f"{name}-{daemon}.log").symlink_to(home / f"log/{daemon}Log")
        master = self.test.start(name, *self.command("condor_master", machine=name), "-f")
        self.test.addCleanup(master.wait, 60)
        self.test.addCleanup(master.send_signal, signal.SIGQUIT)

    def command(self, tool, user="root", machine="cm.test"):
        config = f"CONDOR_CONFIG={self.dir}/{machine}/config"
        return ["env", config, "chroot", f"--userspec={user}", str(CHROOT), tool]

    def run(self, tool, *arguments, user="root", text=None):
        command = [*self.command(tool, user), *arguments]
        return subprocess.run(command, input=text, check=True, text=True, stdout=subprocess.PIPE, timeout=60).stdout

    def ads(self, tool, *arguments):
        return json.loads(self.run(tool, "-json", *arguments) or "[]")

    def submit(self, description):
        """Gives the job's CLUSTER.PROC."""
        common = f"transfer_executable = false\nrequest_memory = 64\nrequest_disk = 1024\ninitialdir = {self.dir}\n"
        return self.run("condor_submit", "-terse", user="trainer", text=f"{common}{description}\nqueue\n").split()[0]

    def job(self, job):
        (ad,) = self.ads("condor_q", "-allusers", job)
        return ad

    @contextlib.contextmanager
    def configured(self, machine, setting, *daemon):
        """Adds a setting for a while. `daemon` names, for the tools, the one that reads it."""
        config = self.dir / machine / "config"
        before = config.read_text()

        def value():
            return self.run("condor_config_val", "-name", *daemon, setting.split()[0])

        def apply(text):
            old = value()
            config.write_text(text)
            self.run("condor_reconfig", "-name", *daemon)
            self.test.wait_for("the daemon to take its settings", lambda: value() != old)

        apply(f"{before}{setting}\n")
        yield
        apply(before)

    def schedd_pid(self):
        log = (self.dir / "cm.test/log/MasterLog").read_text()
        return int(re.findall(r'condor_schedd", pid and pgroup = (\d+)', log)[-1])
