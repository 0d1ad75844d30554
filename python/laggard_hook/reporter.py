"""A thread that sends what the recorder has noted to the agents, as lines on their timings sockets."""

from __future__ import annotations

import atexit
import contextlib
import json
import mmap
import os
import socket
import threading
import time
from typing import Any

from . import rendezvous, say
from .recorder import LAST_CALL, Call, Recorder
from .stack import StackWatch

HOST_SOCKET = "/run/laggard/timings.sock"
SEND_EVERY_S = 0.5
# Lines are made in batches of this many, so that training never waits long for the interpreter.
LINES_IN_DATAGRAM = 200
# An agent that takes no datagram for this long misses the rest of that round.
AGENT_PATIENCE_S = 0.05
# The stack is sent once no call has finished for this long, which is before an agent asks.
QUIET_S = 5.0
# The longest that the last lines may hold up an exit.
EXIT_PATIENCE_S = 1.0
ENTERED = '%s,"seq":%d,"bytes":%d,"step":%s,"start_s":%de-9}\n'
FINISHED = '%s,"seq":%d,"bytes":%d,"step":%s,"start_s":%de-9,"duration_s":%de-9}\n'


class Reporter:
    def __init__(self, recorder: Recorder, who: str, rank: int, world_size: int) -> None:
        self.recorder = recorder
        self.who = who
        self.pid = os.getpid()
        self.stop = threading.Event()
        self.stack = StackWatch()
        self.finished_s = time.monotonic()
        self.stepped = recorder.stepped
        self.unseen_calls = 0
        self.seen_waiting: Call | None = None
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.socket.settimeout(AGENT_PATIENCE_S)
        self.urgent = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.urgent.setblocking(False)

        folder = os.environ.get("LAGGARD_RUN_DIR", "")
        self.own_agent = os.path.join(folder, "timings.sock") if os.path.isdir(folder) else None
        self.agents = [self.own_agent] if self.own_agent else []
        # Two sources for one rank would count each call twice.
        if os.environ.get("NCCL_PROFILER_PLUGIN", "none").lower() == "none":
            self.agents.append(os.environ.get("LAGGARD_TIMINGS_SOCKET", HOST_SOCKET))
        if rank == 0 and not self.own_agent and not any(map(os.path.exists, self.agents)):
            say(f"no agent is at {self.agents[0]}" if self.agents else "NCCL_PROFILER_PLUGIN gives the timings")

        self.threads = [threading.Thread(target=self.run, name="laggard", daemon=True)]
        if self.own_agent:
            with contextlib.suppress(Exception):
                self.share_last_call(os.path.join(folder, "last-calls", str(rank)))
            meeting = (recorder.torch.distributed, folder, rank, world_size, self.stop)
            self.threads.append(threading.Thread(target=rendezvous.meet, args=meeting, name="laggard", daemon=True))
        for thread in self.threads:
            thread.start()
        atexit.register(self.close)
        recorder.on_failure = self.tell_of_failure

    def share_last_call(self, link: str) -> None:
        """gloo aborts at a call of the wrong size. The launcher holds this memory, and reads it then."""
        self.shared = os.open("/dev/shm", os.O_TMPFILE | os.O_RDWR, 0o600)
        # Written, so that using the page cannot fail later.
        if os.write(self.shared, bytes(LAST_CALL.size)) == LAST_CALL.size:
            self.recorder.last_call = mmap.mmap(self.shared, LAST_CALL.size)
            with contextlib.suppress(FileNotFoundError):
                os.unlink(link)
            os.symlink(f"/proc/{self.pid}/fd/{self.shared}", link)

    def run(self) -> None:
        try:
            while not self.stop.wait(SEND_EVERY_S):
                # Calls keep until `laggard run` has started its agent.
                if not self.own_agent or os.path.exists(self.own_agent) or self.has_waited_for_agent():
                    self.report()
            self.report(is_last=True)
        except Exception as error:
            self.recorder.turn_off(error)
            self.send(self.socket, self.agents, self.note({"untimed": "source_off"}))

    def has_waited_for_agent(self) -> bool:
        return not self.threads[-1].is_alive() and len(self.recorder.finished) > LINES_IN_DATAGRAM

    def close(self) -> None:
        """A thread that is in PyTorch's C++ when the interpreter ends would abort the process."""
        if os.getpid() == self.pid:
            self.stop.set()
            until_s = time.monotonic() + EXIT_PATIENCE_S
            for thread in self.threads:
                thread.join(max(0.0, until_s - time.monotonic()))

    def report(self, is_last: bool = False) -> None:
        agents = self.send(self.socket, self.agents, self.note(self.news(is_last)))
        for _ in range(len(self.recorder.finished) // LINES_IN_DATAGRAM + 1):
            if lines := self.finished_lines():
                self.finished_s = time.monotonic()
                agents = self.send(self.socket, agents, lines)
        call = self.oldest_unfinished()
        if call is not None and (call == self.seen_waiting or is_last):
            self.send(self.socket, agents, ENTERED % (*call[:4], call[4] or time.time_ns()))
        self.seen_waiting = call

    def tell_of_failure(self) -> None:
        """Runs in the training thread, whose process may be killed before the next round."""
        with contextlib.suppress(Exception):
            self.send(self.urgent, self.agents, self.note({"failed": True}))

    @staticmethod
    def send(through: socket.socket, agents: list[str], lines: str) -> list[str]:
        """Gives the agents that took the lines."""
        datagram, took = lines.encode(), []
        for agent in agents:
            with contextlib.suppress(OSError):
                through.sendto(datagram, agent)
                took.append(agent)
        return took

    def note(self, news: dict[str, object]) -> str:
        overlaps = self.recorder.gpu is not None and self.recorder.gpu.overlaps
        return self.who + json.dumps({"hook": 1, "overlaps": overlaps, **news})[1:] + "\n"

    def news(self, is_last: bool) -> dict[str, object]:
        recorder = self.recorder
        before, self.stepped = self.stepped, recorder.stepped
        steps, loader_ns, collection_ns, checkpoint_ns = (now - then for now, then in zip(self.stepped, before))
        news: dict[str, object] = {
            "steps": steps,
            "loader_s": loader_ns / 1e9,
            "collection_s": collection_ns / 1e9,
            "checkpoint_s": checkpoint_ns / 1e9,
            # DDP raises from C++, where no wrapper sees it.
            "failed": recorder.waiting is not None and (is_last or recorder.waiting is recorder.failed),
        }
        if not recorder.is_on:
            news["untimed"] = "source_off"
        elif recorder.unseen_calls > self.unseen_calls:
            news["untimed"], self.unseen_calls = "unseen_calls", recorder.unseen_calls
        if time.monotonic() - self.finished_s >= QUIET_S and not is_last:
            news["stack"], has_moved = self.stack.look(recorder.trainer)
            news["busy"] = has_moved or recorder.is_saving
        return news

    def finished_lines(self) -> str:
        finished = self.recorder.finished
        count, gpu = min(len(finished), LINES_IN_DATAGRAM), self.recorder.gpu
        if gpu is None:
            return "".join([FINISHED % finished.popleft() for _ in range(count)])
        lines = []
        for _ in range(count):
            *columns, start, end = finished[0]
            # Calls from before the first on a GPU have the host's times, and those in a graph have none.
            if type(start) is int:
                lines.append(FINISHED % finished[0])
            elif start is not None and end is not None:
                start_ns = gpu.read(start) if gpu.has_fired(end) else None
                if start_ns is None or (end_ns := gpu.read(end)) is None:
                    break
                lines.append(FINISHED % (*columns, start_ns, max(0, end_ns - start_ns)))
            finished.popleft()
        return "".join(lines)

    def oldest_unfinished(self) -> Any:
        """The host runs ahead of a GPU, which is in a call only once it has come to its start."""
        recorder, gpu = self.recorder, self.recorder.gpu
        call: Any = recorder.finished[0][:5] if gpu and recorder.finished else recorder.waiting
        if call is None or type(call[4]) is int:
            return call
        return (*call[:4], 0) if gpu and call[4] is not None and gpu.has_fired(call[4]) else None
