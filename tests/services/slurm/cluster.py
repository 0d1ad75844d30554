"""A real Slurm cluster on loopback, with one slurmd for each node."""

import re
import subprocess

SETTINGS = """
ClusterName=laggard
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort=16817
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={dir}/munge.sock,cred_expire={requeue_delay_s}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={dir}/state
SlurmdSpoolDir={dir}/spool/%n
SlurmctldPidFile={dir}/slurmctld.pid
SlurmdPidFile={dir}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
MessageTimeout=30
GresTypes=other
ReturnToService=2
KillWait=2
"""


class Cluster:
    """`partitions` gives the nodes of each partition. `extras` gives more settings of some nodes."""

    def __init__(self, test, partitions, extras=None, requeue_delay_s=120):
        self.test, self.dir = test, test.dir / "slurm"
        self.env = {"SLURM_CONF": str(self.dir / "slurm.conf"), "PATH": "/usr/sbin:/usr/bin:/bin"}
        nodes = [node for members in partitions.values() for node in members]
        lines = [SETTINGS.format(dir=self.dir, requeue_delay_s=requeue_delay_s)]
        for port, node in enumerate(nodes, 17001):
            (self.dir / "spool" / node).mkdir(parents=True)
            extra = (extras or {}).get(node, "")
            lines.append(f"NodeName={node} NodeHostname=localhost NodeAddr=127.0.0.1 Port={port} CPUs=1 {extra}")
        lines += [f"PartitionName={name} Nodes={','.join(members)} State=UP" for name, members in partitions.items()]
        (self.dir / "slurm.conf").write_text("\n".join(lines) + "\n")

        self.run("mungekey", "--create", "--keyfile", self.dir / "munge.key")
        files = {"key-file": "munge.key", "socket": "munge.sock", "pid-file": "munged.pid", "seed-file": "munge.seed"}
        test.start("munged", "munged", "-F", "-f", *(f"--{k}={self.dir / v}" for k, v in files.items()), env=self.env)
        test.wait_for("munge", (self.dir / "munge.sock").exists)
        test.start("slurmctld", "slurmctld", "-D", env=self.env)
        for node in nodes:
            test.start("slurmd", "slurmd", "-D", "-N", node, env=self.env)
        test.addCleanup(self.cancel_jobs)
        test.wait_for("idle nodes", lambda: self.run("sinfo", "-hN", "-o", "%T").split() == ["idle"] * len(nodes))

    def run(self, *command):
        words = [str(word) for word in command]
        return subprocess.run(words, env=self.env, cwd=self.dir, check=True, capture_output=True, text=True).stdout

    def submit(self, partition, nodes, command, *options):
        """Starts a batch job with one task on each node, and gives its id once it runs."""
        script = "srun " + " ".join(str(word) for word in command)
        output = f"--output={self.test.dir}/job-%j.log"
        settings = ["--parsable", "--open-mode=append", output, f"--partition={partition}", f"--nodes={nodes}"]
        job = self.run("sbatch", *settings, *options, "--wrap", script).strip()
        self.test.wait_for(f"job {job} to run", lambda: self.job(job, "State") == "RUNNING")
        return job

    def job(self, job, field):
        """One field of a job, or of the first task of an array, as squeue gives it."""
        return self.run("squeue", "-h", "--jobs", job, "--Format", f"{field}:").partition("\n")[0].strip()

    def hosts(self, job):
        return self.run("scontrol", "show", "hostnames", self.job(job, "NodeList")).split()

    def node(self, name):
        """A node's state, and why it is out of service."""
        return tuple(self.run("sinfo", "-hN", "--nodes", name, "-o", "%T|%E").strip().split("|"))

    def node_lists(self, job):
        """The nodes that a job requires, and those that it excludes."""
        return tuple(self.run("squeue", "-h", "--jobs", job, "-o", "%n|%x").strip().split("|"))

    def reservations(self):
        return re.findall(r"^ReservationName=(\S+)", self.run("scontrol", "show", "reservations"), re.MULTILINE)

    def cancel_jobs(self):
        """Steps outlive slurmd, so they must end before it does."""
        self.run("scancel", "--user=root")
        self.test.wait_for("the jobs to end", lambda: not self.run("squeue", "-h"))
