"""What both builders make of the programs that they are given."""

import os
import platform
import shutil
import subprocess

import tomllib
from harness import BIN, ROOT, ServiceTest

PLUGIN = "libnccl_profiler_laggard.so"
FILES = ["laggard", "laggard-agent", PLUGIN]
# The other architecture: its name, Debian's name, and its number in an ELF header.
OTHER, OTHER_IN_DEBIAN, OTHER_IN_ELF = {"x86_64": ("aarch64", "arm64", 183), "aarch64": ("x86_64", "amd64", 62)}[
    platform.machine()
]


class Builders(ServiceTest):
    def setUp(self):
        super().setUp()
        # The smallest of the three stands in for each.
        for name in FILES:
            shutil.copy(BIN / PLUGIN, self.dir / name)

    def build(self, kind, *options):
        command = [ROOT / "deploy" / kind / "build", *options, self.dir / "out"]
        env = {**os.environ, "LAGGARD_BIN": str(self.dir)}
        return subprocess.run(command, env=env, capture_output=True, text=True, check=False)

    def expect_refusal(self, reason, *options):
        for kind in ["debian", "rpm"]:
            done = self.build(kind, *options)
            self.assertEqual(done.returncode, 1, done.stderr)
            self.assertRegex(done.stderr, reason)
        self.assertFalse((self.dir / "out").exists())

    def mark_as_foreign(self, name):
        with open(self.dir / name, "r+b") as program:
            program.seek(18)
            program.write(OTHER_IN_ELF.to_bytes(2, "little"))

    def test_a_program_that_needs_a_newer_glibc_than_rocky_linux_8s_is_refused(self):
        # gettid came with glibc 2.30.
        source = b"int gettid(void); int id(void) { return gettid(); }"
        subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", self.dir / PLUGIN], input=source, check=True)
        self.expect_refusal(f"{PLUGIN} needs glibc 2.30, .* 2.28 at most")

    def test_programs_of_another_architecture_than_was_asked_for_are_refused(self):
        self.expect_refusal(f"laggard is for {platform.machine()}, not {OTHER}", "--arch", OTHER)
        self.expect_refusal("--arch takes x86_64 or aarch64", "--arch", "riscv64")
        self.mark_as_foreign(PLUGIN)
        self.expect_refusal(f"{PLUGIN} is for {OTHER}, not {platform.machine()}")

    def test_programs_that_cannot_run_here_are_packed_for_their_own_architecture(self):
        for name in FILES:
            self.mark_as_foreign(name)
        for kind in ["debian", "rpm"]:
            done = self.build(kind)
            self.assertEqual(done.returncode, 0, done.stderr)
        version = tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]["package"]["version"].replace("-", "~")
        endings = [f"_{version}_{OTHER_IN_DEBIAN}.deb", f"-{version}-1.{OTHER}.rpm"]
        expected = {name + ending for name in ["laggard", "laggard-agent"] for ending in endings}
        self.assertEqual({file.name for file in (self.dir / "out").iterdir()}, expected)
