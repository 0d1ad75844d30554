"""Process groups that last for one test: a host's devices, or one device on each of two hosts."""

from __future__ import annotations

import contextlib
import fcntl
import os
import socket
import struct
from datetime import timedelta
from typing import Iterator

import torch.distributed as dist

# `laggard probe` has shorter limits of its own.
PATIENCE = timedelta(minutes=30)
SIOCGIFADDR = 0x8915


class Store:
    """Where the members of a group find each other. Each host has one."""

    def open(self) -> int:
        self.store = dist.TCPStore("127.0.0.1", 0, 1, True, PATIENCE)
        return int(self.store.port)


def interface_of(address: str) -> str | None:
    """The interface that has an IPv4 address. Left alone, gloo looks up the host's name, which may give loopback."""
    with socket.socket() as asker:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                reply = fcntl.ioctl(asker, SIOCGIFADDR, struct.pack("256s", name.encode()))
                if socket.inet_ntoa(reply[20:24]) == address:
                    return name
    return None


@contextlib.contextmanager
def joined(
    backend: str, store: tuple[str, int], name: str, rank: int, size: int, interface: str | None
) -> Iterator[None]:
    if interface:
        os.environ["GLOO_SOCKET_IFNAME"] = interface
    client = dist.PrefixStore(name, dist.TCPStore(*store, 1, False, PATIENCE))
    dist.init_process_group(backend, store=client, rank=rank, world_size=size, timeout=PATIENCE)
    yield
    # After an error the process ends instead, since this could wait for the other members.
    dist.destroy_process_group()
