"""Names each process group as all of its members do, and starts reporting with the first."""

from __future__ import annotations

import json
import os
import socket
import weakref
from typing import Any, Callable

from .patching import Function, wrap
from .recorder import Recorder, Stream

# Far more than an agent follows for one process.
MAX_STREAMS = 16_384


class Group:
    def __init__(self, name: str, ranks: list[int]) -> None:
        self.name = name
        self.ranks = ranks
        self.streams: dict[object, Stream] = {}


class Groups:
    def __init__(self, torch: Any, recorder: Recorder, report: Callable[[Recorder, str, int, int], object]) -> None:
        self.c10d = torch.distributed.distributed_c10d
        self.recorder = recorder
        self.report = report
        self.reset()
        wrap(self.c10d, "_update_default_pg", self._start_at_init)

    def reset(self) -> None:
        # By id, since a reference would keep a destroyed group's communicator alive.
        self.by_id: dict[int, Group | None] = {}
        # A group that is made again goes on with its numbers.
        self.streams: dict[str, Stream] = {}
        self.who = ""

    def stream(self, process_group: Any, op: str, peer: int | None = None) -> Stream | None:
        """None for a group that is not timed. `peer` is a rank of the group."""
        try:
            group = self.by_id[id(process_group)]
        except KeyError:
            group = self.by_id[id(process_group)] = self._describe(process_group)
            weakref.finalize(process_group, self.by_id.pop, id(process_group), None)
        if group is None:
            return None
        return group.streams.get(op if peer is None else (op, peer)) or self._new_stream(group, op, peer)

    def _new_stream(self, group: Group, op: str, peer: int | None) -> Stream | None:
        columns: dict[str, object] = {"group": group.name, "group_size": len(group.ranks), "op": op}
        if peer is not None:
            if not 0 <= peer < len(group.ranks):
                return None
            columns["peer"] = group.ranks[peer]
        text = self.who + json.dumps(columns, separators=(",", ":"))[1:-1]
        if len(self.streams) >= MAX_STREAMS:
            self.recorder.turn_off(f"the process has over {MAX_STREAMS} groups and peers")
            return None
        stream = group.streams[op if peer is None else (op, peer)] = self.streams.setdefault(text, Stream(text))
        return stream

    def _describe(self, process_group: Any) -> Group | None:
        c10d = self.c10d
        members = c10d._pg_group_ranks.get(process_group)
        if members is None or c10d.get_backend(process_group) == "fake":
            return None
        ranks = sorted(members, key=members.get)
        self._start(c10d.get_rank(), c10d.get_world_size())
        if process_group is c10d._get_default_group():
            return Group("world", ranks)
        if len(ranks) == 1:
            return None
        # Groups that are split off in one call have one name, and differ in their first rank.
        label = getattr(process_group, "group_desc", "undefined").replace("undefined", "group")
        return Group(f"{label[:100]}-{str(c10d._pg_names[process_group])[:100]}@{ranks[0]}", ranks)

    def _start_at_init(self, original: Function) -> Function:
        """A rank that never comes to its first call has a stack to show too."""

        def update(process_group: Any) -> Any:
            result = original(process_group)
            try:
                if process_group is not None and self.recorder.is_on:
                    self._describe(process_group)
            except Exception as error:
                self.recorder.turn_off(error)
            return result

        return update

    def _start(self, rank: int, world_size: int) -> None:
        if not self.who:
            self.who = f'{{"job":{json.dumps(_job_name())},"rank":{rank},'
            self.report(self.recorder, self.who, rank, world_size)


def _job_name() -> str | None:
    """Counts only where the agent finds no job. It cannot see variables that the script set itself."""
    address, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")
    if address in ("localhost", "127.0.0.1", "::1", "0.0.0.0"):
        address = socket.gethostname()
    return f"torch-{address[:200]}:{port[:5]}" if address and port else None
