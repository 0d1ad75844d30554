"""One task of a data-parallel job under srun: it works, sums a number with the others, and times that.

Usage: rank.py DIR VARIABLE=VALUE... The task is slow if its environment has all of those values.
"""

import json
import os
import socket
import sys
import time
from multiprocessing.connection import Client, Listener
from pathlib import Path

WORK_S = 0.25
SLOW_WORK_S = 0.4

folder, conditions = Path(sys.argv[1]), [word.split("=") for word in sys.argv[2:]]
env = {"SLURM_RESTART_COUNT": "0", **os.environ}
node, rank, size = env["SLURMD_NODENAME"], int(env["SLURM_PROCID"]), int(env["SLURM_NTASKS"])
work_s = SLOW_WORK_S if all(env[name] == value for name, value in conditions) else WORK_S


def use_gpu():
    script, changed = folder / f"{node}.nvml", folder / f"{node}.nvml.new"
    changed.write_text(f"{script.read_text()}* pids {os.getpid()}\n")
    changed.rename(script)


def meet():
    """Rank 0's connections to all the others, or another's to rank 0."""
    address = f"\0job-{env['SLURM_JOB_ID']}-{env['SLURM_RESTART_COUNT']}"
    if rank == 0:
        listener = Listener(address, "AF_UNIX", backlog=size)
        return [listener.accept() for _ in range(size - 1)]
    while True:
        try:
            return [Client(address, "AF_UNIX")]
        except ConnectionRefusedError:
            time.sleep(0.1)


def all_reduce(peers, value):
    if rank != 0:
        peers[0].send(value)
        return peers[0].recv()
    total = value + sum(peer.recv() for peer in peers)
    for peer in peers:
        peer.send(total)
    return total


use_gpu()
peers, agent = meet(), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
for seq in range(10_000):
    time.sleep(work_s)
    start_s = time.time()
    assert all_reduce(peers, 1) == size
    # The agent finds the job, its attempt and the rank by itself.
    call = {"group": "world", "group_size": size, "op": "all_reduce", "seq": seq, "start_s": start_s}
    agent.sendto(json.dumps({**call, "duration_s": time.time() - start_s}).encode(), str(folder / f"{node}.sock"))
