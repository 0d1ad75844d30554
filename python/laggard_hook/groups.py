"""Names each process group as all of its members do, and starts reporting with the first."""

from __future__ import annotations

import json
import os
import socket
import weakref
from typing import Any, Callable, List, Tuple

from .patching import Function, wrap
from .recorder import Recorder, Stream

# Far more than an agent follows for one process.
MAX_STREAMS = 16_384


# A group's name, and its members' ranks in the job.
Group = Tuple[str, List[int]]


class Groups:
    def __init__(self, torch: Any, recorder: Recorder, report: Callable[[Recorder, str, int, int], object]) -> None:
        self.c10d = torch.distributed.distributed_c10d
        self.recorder = recorder
        self.report = report
        # Where wrappers keep the streams that they have looked up.
        self.caches: list[dict[object, Stream]] = []
        self.reset()
        wrap(self.c10d, "_update_default_pg", self._start_at_init)

    def reset(self) -> None:
        # By id, since a reference would keep a destroyed group's communicator alive.
        self.by_id: dict[int, Group | None] = {}
        # A group that is made again goes on with its numbers.
        self.streams: dict[object, Stream] = {}
        self.who, self.rank = "", 0
        self._forget(0)

    def new_cache(self) -> dict[object, Stream]:
        """It is emptied whenever a group goes, so its keys may be groups' ids or names."""
        self.caches.append({})
        return self.caches[-1]

    def _forget(self, group_id: int) -> None:
        self.by_id.pop(group_id, None)
        for cache in self.caches:
            cache.clear()

    def stream(self, process_group: Any, op: str, peer: int | None = None) -> Stream | None:
        """None for a group that is not timed. `peer` is a rank of the group."""
        if id(process_group) not in self.by_id:
            self.by_id[id(process_group)] = self._describe(process_group)
            weakref.finalize(process_group, self._forget, id(process_group))
        group = self.by_id[id(process_group)]
        if group is None or not (peer is None or 0 <= peer < len(group[1])):
            return None
        name, ranks = group
        key = (name, len(ranks), op, None if peer is None else ranks[peer])
        if key not in self.streams:
            if len(self.streams) >= MAX_STREAMS:
                self.recorder.turn_off(f"the process has over {MAX_STREAMS} groups and peers")
                return None
            columns = {"rank": self.rank, **dict(zip(("group", "group_size", "op", "peer"), key))}
            self.streams[key] = Stream(self.who, json.dumps(columns, separators=(",", ":"))[1:-1])
        return self.streams[key]

    def _describe(self, process_group: Any) -> Group | None:
        c10d = self.c10d
        members = c10d._pg_group_ranks.get(process_group)
        if members is None or c10d.get_backend(process_group) == "fake":
            return None
        ranks = sorted(members, key=members.get)
        self._start(c10d.get_rank(), c10d.get_world_size())
        if process_group is c10d._get_default_group():
            return "world", ranks
        if len(ranks) == 1:
            return None
        # Groups that are split off in one call have one name, and differ in their first rank.
        label = getattr(process_group, "group_desc", "undefined").replace("undefined", "group")
        return f"{label[:60]}-{str(c10d._pg_names[process_group])[:60]}@{ranks[0]}", ranks

    def _start_at_init(self, original: Function) -> Function:
        """A rank that never comes to its first call has a stack to show too."""

        def update(process_group: Any) -> Any:
            result = original(process_group)
            try:
                if process_group is not None and self.c10d.get_backend(process_group) != "fake":
                    self._start(process_group.rank(), process_group.size())
            except Exception as error:
                self.recorder.turn_off(error)
            return result

        return update

    def _start(self, rank: int, world_size: int) -> None:
        if not self.who:
            self.who, self.rank = f'{{"job":{json.dumps(_job_name())},', rank
            self.report(self.recorder, f'{self.who}"rank":{rank},', rank, world_size)


def _job_name() -> str | None:
    """Counts only where the agent finds no job. It cannot see variables that the script set itself."""
    address, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")
    if address in ("localhost", "127.0.0.1", "::1", "0.0.0.0"):
        address = socket.gethostname()
    return f"torch-{address[:200]}:{port[:5]}" if address and port else None
