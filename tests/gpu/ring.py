"""Stands where the agent would, to read each call that the plugin timed. `agent/ring` has the layout."""

import collections
import os
import socket
import struct

HELLO = b"laggard-ring-1"
WORDS = struct.Struct("=8Q")
CAPACITY = 8192
ALL_REDUCE = 1
FINISHED = 1 << 8
OFF = {0: None, 1: "NCCL is 2.27", 2: "the library is RCCL", 3: "/dev/shm lacks room"}

# `all_reduces` has the size, start and duration of each that finished, in order.
Ring = collections.namedtuple("Ring", "off untimed all_reduces")


def listen(path):
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    listener.bind(str(path))
    listener.setblocking(False)
    return listener


def read(listener):
    """The ring that was offered first, or `None`. Its writer must be at rest."""
    try:
        hello, files, _, _ = socket.recv_fds(listener, 64, 1)
    except BlockingIOError:
        return None
    assert hello == HELLO, f"the plugin's ring has another layout, {hello}"
    memory = os.pread(files[0], WORDS.size * (1 + CAPACITY), 0)
    os.close(files[0])
    (written, off, untrusted, unseen, *_), *records = WORDS.iter_unpack(memory)
    assert written <= CAPACITY, "the ring has been overwritten"
    # Only the last word on each call counts.
    calls = {
        (group, seq): (size, start_ns / 1e9, (end_ns - start_ns) / 1e9)
        for _, group, seq, size, start_ns, end_ns, kind, _ in records[:written]
        if kind == FINISHED | ALL_REDUCE
    }
    return Ring(OFF.get(off, "see log.txt"), untrusted + unseen, sorted(calls.values(), key=lambda call: call[1]))
