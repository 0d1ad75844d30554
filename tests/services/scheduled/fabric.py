"""Plays the collectives of simulated jobs, on a timeline that a busy machine does not disturb."""

import itertools
import json
import random
import socket
import threading
import time

COMPUTE_S = 0.1
TRANSFER_S = 0.02


class Fabric:
    """Starts a job's steps once all its ranks have connected, and drops them all when one goes."""

    def __init__(self):
        self.slowness = {}
        self._waiting = {}
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        while True:
            try:
                link, _ = self._listener.accept()
            except OSError:
                return
            with link.makefile() as lines:
                group, size, rank, host = lines.readline().split()
            link.setblocking(False)
            ranks = {number: peer for number, peer in self._waiting.pop(group, {}).items() if is_open(peer[1])}
            ranks[int(rank)] = (host, link)
            if len(ranks) == int(size):
                threading.Thread(target=self._play, args=(group, ranks), daemon=True).start()
            else:
                self._waiting[group] = ranks

    def _play(self, group, ranks):
        noise, start_s = random.Random(group), time.time()
        # Rank 0 that is late from the start passes for logging, and a scheduler may put it on any host.
        if ranks[0][0] in self.slowness:
            ranks[0], ranks[1] = ranks[1], ranks[0]
        try:
            for seq in itertools.count():
                ready_s = {
                    rank: start_s + COMPUTE_S * self.slowness.get(host, 1) * noise.uniform(0.99, 1.01)
                    for rank, (host, _) in ranks.items()
                }
                start_s = max(ready_s.values()) + TRANSFER_S
                time.sleep(max(0, start_s - time.time()))
                for rank, (_, link) in ranks.items():
                    call = {"group": group, "group_size": len(ranks), "op": "all_reduce", "seq": seq, "rank": rank}
                    times = {"start_s": ready_s[rank], "duration_s": start_s - ready_s[rank]}
                    link.sendall(json.dumps(call | times).encode() + b"\n")
        except OSError:
            for _, link in ranks.values():
                link.close()


def is_open(link):
    try:
        link.recv(1)
    except BlockingIOError:
        return True
    link.close()
    return False
