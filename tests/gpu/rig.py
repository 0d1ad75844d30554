"""Starts the programs and the job, and ends them. Nothing here waits past the stage's deadline."""

import contextlib
import itertools
import multiprocessing.connection
import os
import socket
import subprocess
import tempfile
import time
import urllib.request
from pathlib import Path

HOST = "gpu-host"
PLUGIN = "libnccl_profiler_laggard.so"
# Loading PyTorch from a cold disk and making a communicator take well under this.
ANSWER_S = 75

_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class CannotRun(Exception):
    """The machine lacks something that a check needs."""


class Died(Exception):
    """A process crashed or hung."""


def fetch(url):
    with _opener.open(url, timeout=5) as reply:
        return reply.read().decode()


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


class Rig(contextlib.ExitStack):
    def __init__(self, args, report):
        super().__init__()
        self.args, self.report = args, report
        self.began_s = self.deadline_s = time.monotonic()
        self.scratch = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="laggard-")))
        self.log = self.enter_context((report.folder / "log.txt").open("w", buffering=1))
        self.numbers = itertools.count()
        self.cleanups = self
        # Two, until they have been tried and have failed.
        self.ranks = 2
        self.why_one_rank = None

    @contextlib.contextmanager
    def scope(self):
        """Ends the processes that are started inside it."""
        outer = self.cleanups
        try:
            with contextlib.ExitStack() as self.cleanups:
                yield
        finally:
            self.cleanups = outer

    def stage(self, until_s):
        self.deadline_s = self.began_s + until_s
        return self.scope()

    def left_s(self):
        return max(0, self.deadline_s - time.monotonic())

    def path(self, name):
        return self.scratch / f"{name}-{next(self.numbers)}"

    def built(self, name):
        path = self.args.bin.resolve() / name
        if not path.exists():
            raise CannotRun(f"{path} is not built: run `cargo build --release --workspace`, or give --bin")
        return path

    def start(self, *command, env=None, **options):
        command = [str(word) for word in command]
        print("==", *command, file=self.log)
        # Settings in the caller's environment would point these at other agents, analyzers and plugins.
        ours = ("LAGGARD_", "NCCL_PROFILER_")
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
        options = {"stdin": subprocess.DEVNULL, "stdout": self.log, "stderr": self.log, **options}
        try:
            process = subprocess.Popen(command, env={**inherited, **(env or {})}, **options)
        except OSError as error:
            raise CannotRun(str(error)) from error
        self.cleanups.callback(process.wait)
        self.cleanups.callback(process.kill)
        return process

    def wait(self, process):
        try:
            process.wait(self.left_s())
        except subprocess.TimeoutExpired as error:
            raise CannotRun("no time is left") from error

    def serve(self, program, *options):
        """Starts one of Laggard's programs, and gives its process and URL once it answers."""
        address = free_address()
        process = self.start(self.built(program), *options, "--listen", address)
        while process.poll() is None and self.left_s():
            with contextlib.suppress(OSError):
                fetch(f"http://{address}/healthz")
                return process, f"http://{address}"
            time.sleep(0.1)
        raise Died(f"{program} did not start; see log.txt")

    def start_laggard(self):
        _, analyzer = self.serve("laggard", "serve", "--data-dir", self.path("data"))
        timings = self.path("socket")
        options = ["--analyzer", analyzer, "--host", HOST, "--job", "qualify", "--timings-socket", timings]
        process, agent = self.serve("laggard-agent", *options)
        return Laggard(process, agent, analyzer, timings)

    def plugin_settings(self, timings, kernel_events_on_2_27):
        return {
            "NCCL_PROFILER_PLUGIN": str(self.built(PLUGIN)),
            "LAGGARD_TIMINGS_SOCKET": str(timings),
            "LAGGARD_NCCL_KERNEL_EVENTS": str(int(kernel_events_on_2_27)),
        }

    def plain_job(self):
        """A job with nothing of ours in it: on two ranks if the machine can have them, else on one."""
        try:
            return Job(self, lambda rank: {})
        except Died as why:
            if self.ranks == 1:
                raise CannotRun(f"PyTorch does not run here: {why}") from why
            self.ranks, self.why_one_rank = 1, f"two ranks do not run here, even without the plugin: {why}"
            return self.plain_job()


class Laggard:
    """An agent and its analyzer."""

    def __init__(self, process, agent, analyzer, timings):
        self.process, self.agent, self.analyzer, self.timings = process, agent, analyzer, timings


class Job:
    """The ranks of `job.py`. `settings` gives a rank's own variables."""

    def __init__(self, rig, settings):
        self.rig, self.ranks, self.processes = rig, [], []
        script, store = Path(__file__).with_name("job.py"), rig.path("store")
        if not rig.left_s():
            raise CannotRun("no time is left")
        for rank in range(rig.ranks):
            ours, theirs = multiprocessing.connection.Pipe()
            env = {"RANK": str(rank), "WORLD_SIZE": str(rig.ranks), **settings(rank)}
            with theirs:
                number = theirs.fileno()
                self.processes.append(rig.start(rig.args.python, script, store, number, env=env, pass_fds=[number]))
            self.ranks.append(rig.cleanups.enter_context(ours))
        self.facts = self.ask("describe")
        rig.report.machine.update(self.facts[0], ranks=rig.ranks)

    def tell(self, *command):
        for rank in self.ranks:
            # A rank that has died is noticed when its answer is due.
            with contextlib.suppress(OSError):
                rank.send(command)

    def has_answered(self):
        return any(rank.poll() for rank in self.ranks)

    def answers(self):
        """Each rank's answer to the last command."""
        left_s = self.rig.left_s()
        until_s, answers = time.monotonic() + min(ANSWER_S, left_s), {}
        try:
            while waiting := [rank for rank in self.ranks if rank not in answers]:
                ready = multiprocessing.connection.wait(waiting, until_s - time.monotonic())
                if not ready:
                    raise Died("the job hung") if left_s > ANSWER_S else CannotRun("the job outlasted the time left")
                answers.update((rank, rank.recv()) for rank in ready)
        except (EOFError, OSError) as error:
            raise Died("a rank died; see log.txt") from error
        finally:
            if len(answers) < len(self.ranks):
                for process in self.processes:
                    process.kill()
        return [answers[rank] for rank in self.ranks]

    def ask(self, *command):
        self.tell(*command)
        return self.answers()

    def batches_for(self, seconds):
        """How many micro-batches take this long."""
        trial = 8
        self.ask("train", 2, trial, 0)
        short_s, long_s = (min(step[1] for step in self.ask("train", 3, n, 0)[0]) for n in [trial, 2 * trial])
        # The difference leaves out the all-reduce and the optimizer. Noise must not make it zero.
        return max(1, round(seconds * trial / max(long_s - short_s, short_s / 8)))
