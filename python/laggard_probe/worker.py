"""An object in a process of its own, which can hang or crash and be replaced."""

from __future__ import annotations

import ctypes
import multiprocessing
import os
import signal
import time
from multiprocessing.connection import Connection
from typing import Any

PR_SET_PDEATHSIG = 1
MAX_ERROR_CHARACTERS = 300


def describe_error(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:MAX_ERROR_CHARACTERS]


class Worker:
    """Holds an instance of `kind`. Its process starts when it is first asked, or again after `kill`."""

    def __init__(self, kind: type, *arguments: Any) -> None:
        self.kind, self.arguments = kind, arguments
        self.running: tuple[int, Connection] | None = None

    def pipe(self) -> Connection:
        if self.running is None:
            ours, theirs = multiprocessing.Pipe()
            pid = os.fork()
            if pid == 0:
                self.serve(theirs)
            theirs.close()
            self.running = pid, ours
        return self.running[1]

    def serve(self, pipe: Connection) -> None:
        try:
            # No load may outlive the probe, however that ends.
            ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
            instance = self.kind(*self.arguments)
            while True:
                method, arguments = pipe.recv()
                pipe.send({"done": getattr(instance, method)(**arguments)})
        except Exception as error:
            pipe.send({"failed": describe_error(error)})
        finally:
            os._exit(1)

    def kill(self) -> None:
        """Does not wait: a process that is stuck in a driver may never end."""
        if self.running is not None:
            (pid, pipe), self.running = self.running, None
            os.kill(pid, signal.SIGKILL)
            pipe.close()

    def tell(self, method: str, arguments: dict[str, Any]) -> None:
        try:
            self.pipe().send((method, arguments))
        except BrokenPipeError:
            # `answer` finds it dead.
            pass

    def answer(self, timeout_s: float) -> Any:
        try:
            answer = self.pipe().recv() if self.pipe().poll(timeout_s) else "hung"
        except (EOFError, OSError):
            answer = {"failed": "its process died"}
        if "done" not in answer:
            self.kill()
        return answer


def ask_all(calls: list[tuple[Worker, str, dict[str, Any]]], timeout_s: float) -> list[Any]:
    """Makes the calls at once. Each answer is `{"done": VALUE}`, `{"failed": WHY}` or `"hung"`."""
    deadline_s = time.monotonic() + timeout_s
    for worker, method, arguments in calls:
        worker.tell(method, arguments)
    return [worker.answer(max(0, deadline_s - time.monotonic())) for worker, _, _ in calls]
