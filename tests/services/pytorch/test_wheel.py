"""The wheel, and how `laggard run` stands between a user and any command."""

import json
import os
import signal
import subprocess
import sys
import time
import zipfile

import packaged
from harness import ROOT, ServiceTest

# Prints each signal that it gets, and exits with their number once its input closes.
COUNTER = """
import signal, sys
got = []
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, lambda number, _: got.append(print(number, flush=True)))
print("ready", flush=True)
sys.stdin.read()
sys.exit(len(got))
"""


class Wheel(ServiceTest):
    def launch(self, *arguments, env=None, **options):
        command = [packaged.installed() / "laggard", "run", *arguments]
        env = {**os.environ, **packaged.CLEAN, "TMPDIR": str(self.dir), **(env or {})}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        process = self.enterContext(subprocess.Popen(command, env=env, cwd=self.dir, **pipes, **options))
        self.addCleanup(process.kill)
        return process

    def test_it_is_for_old_systems_and_needs_neither_pytorch_nor_rust(self):
        self.assertIn("manylinux_2_17", packaged.built().name)
        audit = " ".join(packaged.run(packaged.TOOLS / "auditwheel", "show", packaged.built()).split())
        self.assertIn('consistent with the following platform tag: "manylinux_2_17', audit)
        with zipfile.ZipFile(packaged.built()) as files:
            (metadata,) = (name for name in files.namelist() if name.endswith("/METADATA"))
            self.assertNotIn(b"Requires-Dist", files.read(metadata))
            self.assertIn("laggard/py.typed", files.namelist())
        programs = packaged.installed()
        ask = "import ctypes, sys, laggard; ctypes.CDLL(str(laggard.plugin_path())); print('torch' in sys.modules)"
        self.assertEqual(packaged.run(programs / "python", "-c", ask), "False\n")
        self.assertIn("laggard-agent", packaged.run(programs / "laggard-agent", "--version"))
        self.assertIn("Suspect node-5", packaged.run(programs / "laggard", "analyze", ROOT / "examples/slow-gpu"))

    def test_the_probe_runs_as_a_module_on_that_python(self):
        python = self.dir / "bare/bin/python"
        packaged.run(packaged.PYTHON, "-m", "venv", python.parents[1])
        packaged.run(python, "-m", "pip", "install", "--no-index", packaged.built())
        env = {"PATH": os.environ["PATH"], "HOME": str(self.dir)}
        done = subprocess.run([python, "-m", "laggard", "probe"], env=env, capture_output=True, text=True, check=False)
        self.assertEqual(done.returncode, 4, done.stderr)
        self.assertIn(f"{python} cannot load PyTorch", done.stdout)

    def test_streams_and_the_exit_code_pass_through_and_nothing_is_left(self):
        job = self.launch("--", "sh", "-c", 'cat; printf "$1" >&2; exit 3', "sh", "--json")
        out, err = job.communicate(b"\xff no end", timeout=30)
        self.assertEqual((job.returncode, out), (3, b"\xff no end"))
        self.assertIn(b"no PyTorch process group was seen", err)
        self.assertEqual(list(self.dir.iterdir()), [])

    def test_the_result_is_the_last_line_whatever_came_before(self):
        out, _ = self.launch("--json", "--", "printf", "no end").communicate(timeout=30)
        self.assertEqual((out.splitlines()[0], json.loads(out.splitlines()[-1])), (b"no end", {"jobs": []}))

    def test_it_ends_as_the_job_did_or_as_a_shell_would(self):
        for command, code in [
            (["sh", "-c", "kill -SEGV $$"], -signal.SIGSEGV),
            (["no-such-program"], 127),
            (["/"], 126),
        ]:
            self.assertEqual(self.launch("--", *command).wait(30), code, command)

    def test_a_signal_arrives_once_whether_it_was_for_the_launcher_or_its_group(self):
        job = self.launch("--", sys.executable, "-c", COUNTER, start_new_session=True)
        self.assertEqual(job.stdout.readline(), b"ready\n")
        signals = [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1]
        for send in [os.kill, os.killpg]:
            for number in signals:
                send(job.pid, number)
                self.assertEqual(int(job.stdout.readline()), number)
                time.sleep(0.5)
        out, _ = job.communicate(timeout=30)
        self.assertEqual((job.returncode, out), (2 * len(signals), b""))

    def test_a_launcher_that_is_killed_takes_the_job_and_its_own_files_along(self):
        job = self.launch("--", "sh", "-c", "echo ready; exec sleep 600")
        job.stdout.readline()
        job.kill()
        # The pipes close only once the job and the watcher have gone.
        job.communicate(timeout=30)
        self.assertEqual(list(self.dir.iterdir()), [])

    def test_the_jobs_python_keeps_its_own_path_and_sitecustomize(self):
        (self.dir / "sitecustomize.py").write_text("print('own')")
        command = [sys.executable, "-c", "import sys; print(sys.path)"]
        env = {"PYTHONPATH": str(self.dir)}
        plain = subprocess.check_output(command, env={**os.environ, **packaged.CLEAN, **env})
        self.assertTrue(plain.startswith(b"own\n"))
        self.assertEqual(self.launch("--", *command, env=env).communicate(timeout=30)[0], plain)
