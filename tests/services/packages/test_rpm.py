"""Builds the RPMs and installs them with rpm. This is Debian, so rpm is told not to look for what they require."""

import json
import re
import subprocess
import tempfile
from pathlib import Path

from harness import ROOT, ServiceTest
from machine import Machine

CONFIGS = ["/etc/laggard/laggard.toml", "/etc/default/laggard-agent"]
NAMES = ["laggard", "laggard-agent"]


class Rpms(ServiceTest):
    @classmethod
    def setUpClass(cls):
        out = Path(cls.enterClassContext(tempfile.TemporaryDirectory()))
        subprocess.run([ROOT / "deploy/rpm/build", out], check=True)
        cls.packages = sorted(out.glob("*.rpm"))

    def setUp(self):
        super().setUp()
        self.machine = Machine(self)
        self.rpm("--install", "--nodeps", *self.packages)

    def rpm(self, *arguments):
        return self.machine.run("rpm", "--dbpath=/var/lib/rpm", *arguments)

    def enabled(self):
        wanted = self.machine.path("/etc/systemd/system/multi-user.target.wants")
        return [name for name in NAMES if (wanted / f"{name}.service").is_symlink()]

    def test_the_programs_the_example_and_the_plugin_work_where_they_are_installed(self):
        machine = self.machine
        analyze = ["laggard", "analyze", "--json", "/usr/share/doc/laggard/examples/slow-gpu"]
        result = json.loads(machine.run("runuser", "-u", "laggard", "--", *analyze))
        self.assertEqual([suspect["host"] for suspect in result["jobs"][0]["suspects"]], ["node-5"])
        machine.run("runuser", "-u", "laggard-agent", "--", "laggard-agent", "--version")
        load = "import ctypes; ctypes.CDLL('/usr/lib64/libnccl-profiler-laggard.so').ncclProfiler_v4"
        machine.run("python3", "-c", load)
        complete = ". /usr/share/bash-completion/completions/laggard; complete -p laggard"
        self.assertIn("_laggard", machine.run("bash", "-c", complete))

    def test_they_require_only_what_rocky_linux_8_has_and_own_none_of_its_folders(self):
        required = self.rpm("--query", "--requires", *NAMES)
        self.assertLessEqual(max(int(minor) for minor in re.findall(r"GLIBC_2\.(\d+)", required)), 28)
        known = r"(ld-linux|lib(c|dl|m|pthread|rt|util)\.so|config\(|rpmlib\((Comp|FileD|PayloadF|Tilde)).*"
        others = {line for line in required.splitlines() if not re.fullmatch(known, line)}
        self.assertEqual(others, {"/bin/sh", "shadow-utils"})
        self.assertEqual([path for path in self.rpm("--query", "--list", *NAMES).split() if "laggard" not in path], [])

    def test_an_upgrade_keeps_the_settings_and_a_removal_keeps_the_cases(self):
        machine = self.machine
        self.assertEqual(self.enabled(), NAMES)
        self.assertEqual(self.rpm("--query", "--configfiles", *NAMES).split(), CONFIGS)
        machine.run("systemctl", "disable", "laggard")
        machine.path(CONFIGS[0]).write_text("# mine\n")
        machine.run("install", "-D", "/dev/null", "/var/lib/laggard/stored")
        self.rpm("--reinstall", "--nodeps", *self.packages)
        self.assertEqual(machine.path(CONFIGS[0]).read_text(), "# mine\n")
        self.assertEqual(self.enabled(), ["laggard-agent"])

        self.rpm("--erase", *NAMES)
        self.assertEqual(self.enabled(), [])
        self.assertFalse(machine.path("/usr/bin/laggard").exists() or machine.path("/usr/share/laggard").exists())
        self.assertEqual(machine.path(f"{CONFIGS[0]}.rpmsave").read_text(), "# mine\n")
        self.assertTrue(machine.path("/var/lib/laggard/stored").exists())
