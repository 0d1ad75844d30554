"""One rank of a data-parallel job over gloo. A timed sleep stands in for the GPU's work.

    job.py FOLDER RANK RANKS --socket PATH    runs until FOLDER/finish exists, and reports its calls
    job.py FOLDER RANK RANKS --trace STEPS    writes a profiler trace to FOLDER/traces

A rank computes longer by the factor in FOLDER/slow-RANK, and stops itself if FOLDER/stop-RANK exists.
"""

import argparse
import contextlib
import json
import os
import signal
import socket
import time
from pathlib import Path

import torch
import torch.distributed as dist

COMPUTE_S = 0.2

parser = argparse.ArgumentParser()
parser.add_argument("folder", type=Path)
parser.add_argument("rank", type=int)
parser.add_argument("ranks", type=int)
parser.add_argument("--socket")
parser.add_argument("--trace", type=int)
args = parser.parse_args()


def compute():
    slow, stop = args.folder / f"slow-{args.rank}", args.folder / f"stop-{args.rank}"
    if stop.exists():
        stop.unlink()
        os.kill(os.getpid(), signal.SIGSTOP)
    factor = 1.0
    with contextlib.suppress(OSError, ValueError):
        factor = float(slow.read_text())
    time.sleep(COMPUTE_S * factor)


def run_reporting():
    agent = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    agent.setblocking(False)

    def tell(call):
        with contextlib.suppress(OSError):
            agent.sendto(json.dumps(call).encode(), args.socket)

    gradients = torch.zeros(16384)
    seq = 0
    # The last gradient carries the wish to finish, so that all ranks leave after the same step.
    while gradients[-1] == 0:
        compute()
        gradients[-1] = (args.folder / "finish").exists()
        call = {"job": "live", "rank": args.rank, "group": "world", "seq": seq, "op": "all_reduce"}
        call |= {"bytes": gradients.nbytes, "group_size": args.ranks, "start_s": time.time()}
        tell(call)
        dist.all_reduce(gradients)
        tell(call | {"duration_s": time.time() - call["start_s"]})
        seq += 1


def run_profiled():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
    traces = args.folder / "traces"
    traces.mkdir(exist_ok=True)
    with torch.profiler.profile(
        schedule=torch.profiler.schedule(wait=1, warmup=1, active=args.trace, repeat=1),
        on_trace_ready=lambda done: done.export_chrome_trace(str(traces / f"rank{args.rank}.json.gz")),
    ) as profiler:
        for _ in range(args.trace + 2):
            compute()
            model(torch.ones(8, 64)).sum().backward()
            profiler.step()


torch.set_num_threads(1)
# gloo spins when a wake-up preempts the holder of its lock.
os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
dist.init_process_group("gloo", init_method=f"file://{args.folder}/store", rank=args.rank, world_size=args.ranks)
if args.trace:
    run_profiled()
else:
    run_reporting()
dist.barrier()
dist.destroy_process_group()
