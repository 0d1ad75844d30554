"""A throwaway view of this machine, in which packages are installed and their units started."""

import re
import shlex
import subprocess
from collections import defaultdict
from pathlib import Path

from harness import ROOT

# Writes to the system's folders go to memory, and the checkout is out of sight.
SET_UP = """
mount -t tmpfs tmpfs "$1"
for folder in etc usr var; do
  mkdir "$1/$folder" "$1/$folder.work"
  mount -t overlay overlay -o "lowerdir=/$folder,upperdir=$1/$folder,workdir=$1/$folder.work" "/$folder"
done
mount -t tmpfs -o mode=755 tmpfs /run
mount -t tmpfs tmpfs "$2"
echo ready
exec cat
"""


def settings(text):
    """Each key of a unit or an environment file, with all of its values."""
    found = defaultdict(list)
    for key, value in re.findall(r"^(\w+)=(.*)$", text, re.MULTILINE):
        found[key].append(value)
    return found


def system_calls(names):
    """The calls that the words of a SystemCallFilter stand for."""
    calls = {name for name in names if not name.startswith("@")}
    for group in set(names) - calls:
        lines = subprocess.check_output(["systemd-analyze", "syscall-filter", group], text=True).splitlines()
        calls |= system_calls([line.strip() for line in lines[1:] if line.strip() and "#" not in line])
    return calls


class Machine:
    def __init__(self, test):
        self.test = test
        (test.dir / "changes").mkdir()
        command = ["unshare", "--mount", "sh", "-ec", SET_UP, "sh", test.dir / "changes", ROOT]
        holder = test.enterContext(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd="/"))
        test.assertEqual(holder.stdout.readline(), b"ready\n")
        self.enter = ["nsenter", f"--target={holder.pid}", "--mount", "env", "-i", "PATH=/usr/sbin:/usr/bin"]
        self.root = Path(f"/proc/{holder.pid}/root")

    def path(self, name):
        return self.root / name.lstrip("/")

    def run(self, *command):
        done = subprocess.run([*self.enter, *map(str, command)], capture_output=True, text=True, check=False)
        self.test.assertEqual(done.returncode, 0, f"{command}\n{done.stdout}{done.stderr}")
        return done.stdout

    def unit(self, name):
        return settings(self.path(f"/lib/systemd/system/{name}.service").read_text())

    def start(self, name, label, **environment):
        """Starts a unit with its user, capabilities, folders and variables, and records its system calls."""
        unit = self.unit(name)
        (user,) = unit["User"]
        for parent, key in [("/var/lib", "StateDirectory"), ("/run", "RuntimeDirectory")]:
            for folder in unit[key]:
                mode = (unit[f"{key}Mode"] or ["755"])[0]
                self.run("install", "-d", "-o", user, "-g", user, "-m", mode, f"{parent}/{folder}")
        files = [self.path(file.lstrip("-")) for file in unit["EnvironmentFile"]]
        lines = [*unit["Environment"], *(file.read_text() for file in files if file.exists())]
        variables = {key: values[-1] for key, values in settings("\n".join(lines)).items()}
        words = " ".join(unit["AmbientCapabilities"]).lower().split()
        capabilities = ",".join(["-all", *(word.replace("cap_", "+") for word in words)])
        return self.test.start(
            label,
            *self.enter,
            *(f"{key}={value}" for key, value in (variables | environment).items()),
            *("strace", "-D", "-f", "-qq", "-s0", "-o", self.test.dir / f"{label}.calls"),
            *("setpriv", f"--reuid={user}", f"--regid={user}", "--init-groups", "--no-new-privs"),
            *(f"--{kind}={capabilities}" for kind in ["inh-caps", "ambient-caps", "bounding-set"]),
            *shlex.split(unit["ExecStart"][0]),
            umask=int(unit["UMask"][0], 8),
        )

    def forbidden_calls(self, name, label):
        """The system calls that a unit's program made and its filter would have refused."""
        trace = (self.test.dir / f"{label}.calls").read_text().split(f'execve("/usr/bin/{name}"')[1]
        made = set(re.findall(r"^\d+ +(\w+)\(", trace, re.MULTILINE))
        self.test.assertIn("bind", made)
        allowed = set()
        for line in self.unit(name)["SystemCallFilter"]:
            calls = system_calls(line.lstrip("~").split())
            allowed = allowed - calls if line.startswith("~") else allowed | calls
        return made - allowed
