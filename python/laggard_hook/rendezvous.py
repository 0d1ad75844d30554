"""Introduces the `laggard run` of each node to that of rank 0, through the job's own store.

The hook and its launcher talk through files in the launcher's private folder:

    ranks/N            hook: rank N is here
    last-calls/N       hook: a link to the memory that holds its latest call
    lead               hook of rank 0: judge the job. Holds this node's addresses, if others need them
    offer              where the judge listens, and its certificate. Written there, and copied here
    digest             launcher: the SHA-256 of its token
    admitted/DIGEST    hook of rank 0: that token may push and read

No secret passes through the store. Its `get` waits for a key while holding the connection that the
job uses too, so a key is read only once a counter says that it is there.
"""

from __future__ import annotations

import contextlib
import os
import re
import socket
import threading
import time
from pathlib import Path
from typing import Any, Callable

from . import say

# The ranks of one launcher leave `init_process_group` within this time of each other.
LOCAL_RANKS_S = 3.0
GIVE_UP_S = 120.0
FILE_POLL_S = 0.05
STORE_POLL_S = 0.5
MAX_OFFER_BYTES = 16_384


class _OutOfTime(Exception):
    pass


def meet(dist: Any, folder: str, rank: int, world_size: int, stop: threading.Event) -> None:
    try:
        _Meeting(dist, Path(folder), stop).attend(rank, world_size)
    except Exception as error:
        if not stop.is_set() and dist.is_initialized():
            reason = "not all of them run under `laggard run`" if isinstance(error, _OutOfTime) else repr(error)
            say(f"rank {rank} could not meet the job's other nodes: {reason}")


class _Meeting:
    def __init__(self, dist: Any, folder: Path, stop: threading.Event) -> None:
        # Asked for at each use, since a reference would keep a destroyed group's port taken.
        self.store = dist.distributed_c10d._get_default_store
        self.folder = folder
        self.stop = stop
        self.from_s = time.monotonic()

    def attend(self, rank: int, world_size: int) -> None:
        (self.folder / "ranks" / str(rank)).touch()
        is_alone = False
        if os.environ.get("LOCAL_WORLD_SIZE", str(world_size)) == str(world_size):
            with contextlib.suppress(_OutOfTime):
                self.wait(lambda: len(os.listdir(self.folder / "ranks")) >= world_size, FILE_POLL_S, LOCAL_RANKS_S)
                is_alone = True
        if rank == 0:
            self.write("lead", "" if is_alone else "\n".join(self.addresses()))
        if is_alone:
            return
        if rank == 0:
            self.invite(world_size - 1)
        else:
            self.join()

    def invite(self, guests: int) -> None:
        self.publish("offer", self.read("offer"))
        number = 0
        # After a restart, the store may still hold the guests of the attempt before.
        while number < guests or number < self.store().add("laggard/guests", 0):
            number += 1
            digest = self.fetch(f"guest/{number}").decode(errors="replace")
            if re.fullmatch("[0-9a-f]{64}", digest):
                (self.folder / "admitted" / digest).touch()

    def join(self) -> None:
        digest = self.read("digest")
        self.publish(f"guest/{self.store().add('laggard/guests', 1)}", digest)
        offer = self.fetch("offer")[:MAX_OFFER_BYTES]
        if not (self.folder / "offer").exists():
            self.write("offer", offer.decode())

    def addresses(self) -> list[str]:
        """Rank 0 is usually where the store is. Guests try each."""
        store = self.store()
        while hasattr(store, "underlying_store"):
            store = store.underlying_store
        known = [it for it in (os.environ.get("MASTER_ADDR"), getattr(store, "host", None)) if it]
        is_local = known and all(it in ("localhost", "::1") or it.startswith("127.") for it in known)
        return ["127.0.0.1"] if is_local else list(dict.fromkeys([*known, socket.gethostname()]))

    def wait(self, is_done: Callable[[], object], every_s: float, limit_s: float = GIVE_UP_S) -> None:
        while not is_done():
            if self.stop.wait(every_s) or time.monotonic() - self.from_s > limit_s:
                raise _OutOfTime
        if self.stop.is_set():
            raise _OutOfTime

    def publish(self, key: str, text: str) -> None:
        self.store().set(f"laggard/{key}", text)
        self.store().add(f"laggard/{key}/is_set", 1)

    def fetch(self, key: str) -> bytes:
        self.wait(lambda: self.store().add(f"laggard/{key}/is_set", 0), STORE_POLL_S)
        return bytes(self.store().get(f"laggard/{key}"))

    def read(self, name: str) -> str:
        self.wait((self.folder / name).exists, FILE_POLL_S)
        return (self.folder / name).read_text()

    def write(self, name: str, text: str) -> None:
        draft = self.folder / f"{name}.{os.getpid()}"
        draft.write_text(text)
        draft.replace(self.folder / name)
