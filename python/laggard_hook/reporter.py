"""A thread that sends what the recorder has noted to the agents, as lines on their timings sockets."""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import socket
import threading
import time

from . import rendezvous, say
from .recorder import Call, Recorder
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


class Reporter:
    def __init__(self, recorder: Recorder, who: str, rank: int, world_size: int) -> None:
        self.recorder = recorder
        self.who = who
        self.pid = os.getpid()
        self.to_wall_ns = time.time_ns() - time.monotonic_ns()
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
            meeting = (recorder.torch.distributed, folder, rank, world_size, self.stop)
            self.threads.append(threading.Thread(target=rendezvous.meet, args=meeting, name="laggard", daemon=True))
        for thread in self.threads:
            thread.start()
        atexit.register(self.close)
        recorder.announce = self.announce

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
        if call is not None and (call is self.seen_waiting or is_last):
            self.send(self.socket, agents, self.entered_line(call))
        self.seen_waiting = call

    def announce(self, call: Call) -> None:
        """Runs in the training thread."""
        with contextlib.suppress(Exception):
            note = self.note({"failed": call is self.recorder.failed})
            self.send(self.urgent, self.agents, note + self.entered_line(call))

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
        finished, to_wall_ns, lines = self.recorder.finished, self.to_wall_ns, []
        for _ in range(min(len(finished), LINES_IN_DATAGRAM)):
            (stream, seq, size, step, start), end = finished[0]
            if type(start) is not int or type(end) is not int:
                if start is None or end is None:
                    finished.popleft()
                    continue
                if (times := self.gpu_times(start, end)) is None:
                    break
                start, end = times
            finished.popleft()
            lines.append(
                f'{stream.columns},"seq":{seq},"bytes":{size or "null"},"step":{step or "null"},'
                f'"start_s":{start + to_wall_ns}e-9,"duration_s":{end - start}e-9}}\n'
            )
        return "".join(lines)

    def gpu_times(self, start: object, end: object) -> tuple[int, int] | None:
        gpu = self.recorder.gpu
        if gpu is None or not gpu.has_fired(end):
            return None
        # A call may have begun before the first call on a GPU changed the clock.
        start_ns = start if isinstance(start, int) else gpu.read(start)
        end_ns = None if start_ns is None else gpu.read(end)
        if start_ns is None or end_ns is None:
            return None
        return start_ns, max(start_ns, end_ns)

    def oldest_unfinished(self) -> Call | None:
        """The host runs ahead of a GPU, which is in a call only once it has come to its start."""
        recorder = self.recorder
        call = recorder.finished[0][0] if recorder.gpu and recorder.finished else recorder.waiting
        if call is None or call[4] is None or isinstance(call[4], int):
            return call
        return call if recorder.gpu and recorder.gpu.has_fired(call[4]) else None

    def entered_line(self, call: Call) -> str:
        stream, seq, size, _, start = call
        start_ns = (start if isinstance(start, int) else time.monotonic_ns()) + self.to_wall_ns
        return f'{stream.columns},"seq":{seq},"bytes":{size or "null"},"start_s":{start_ns}e-9}}\n'
