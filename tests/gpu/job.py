"""One rank of a training job, which does what it is told over a pipe: `job.py STORE PIPE`.

With a GPU it uses NCCL. Without one it uses gloo and a tiny model, and sleeps for the GPU's work.
"""

import contextlib
import multiprocessing.connection
import os
import random
import sys
import time

import torch
import torch.distributed as dist

RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
GPUS = torch.cuda.device_count()
DEVICE = torch.device("cuda", RANK % GPUS) if GPUS else torch.device("cpu")
WIDTH, BATCH = (2048, 16384) if GPUS else (16, 8)
CPU_BATCH_S = 0.01
# No other call is of this size, by which the timed ones are found among the plugin's records.
TIMED_FLOATS = 65000
TIMED_CALLS = 40
# The last rank is late for each timed call by another time, so that no call's time passes for another's.
LATE_S = (0.02, 0.12)


def synchronize():
    if GPUS:
        torch.cuda.synchronize()


class Job:
    def __init__(self):
        layers = [part for _ in range(4) for part in (torch.nn.Linear(WIDTH, WIDTH), torch.nn.GELU())]
        kind = torch.bfloat16 if GPUS else torch.float32
        self.model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers).to(DEVICE, kind))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-6)
        self.batch = torch.randn(BATCH, WIDTH, device=DEVICE, dtype=kind)

    def describe(self):
        facts = {"torch": str(torch.__version__), "backend": str(dist.get_backend())}
        if GPUS:
            gpu = torch.cuda.get_device_properties(DEVICE)
            facts |= {"gpu": gpu.name, "uuid": f"GPU-{gpu.uuid}", "ranks_share_a_gpu": GPUS < RANKS}
            facts |= {"nccl": ".".join(map(str, torch.cuda.nccl.version()))}
        return facts

    def train(self, steps, batches, least_s):
        """Gives each step's start and duration. A step idles until `least_s`, as if for its next batch."""
        times = []
        for _ in range(steps):
            start_s, began_s = time.time(), time.monotonic()
            for batch in range(batches):
                with self.model.no_sync() if batch < batches - 1 else contextlib.nullcontext():
                    self.model(self.batch).square().mean().backward()
                if not GPUS:
                    time.sleep(CPU_BATCH_S)
            self.optimizer.step()
            self.optimizer.zero_grad()
            synchronize()
            time.sleep(max(0, began_s + least_s - time.monotonic()))
            times.append((start_s, time.monotonic() - began_s))
        return times

    def issue(self, calls):
        """How long this many small all-reduces take."""
        small, began_s = torch.zeros(4, device=DEVICE), time.monotonic()
        for _ in range(calls):
            dist.all_reduce(small)
        synchronize()
        return time.monotonic() - began_s

    def calls(self, scenario):
        """Times all-reduces in the midst of a scenario's other calls. Gives their size and durations."""
        timed, other = torch.zeros(TIMED_FLOATS, device=DEVICE), torch.zeros(1024, device=DEVICE)

        def eager():
            dist.all_reduce(timed)

        def all_to_all():
            # Each rank sends 4 KiB to itself and 4 MiB to the other.
            sizes = [1 << (10 if peer == RANK else 20) for peer in range(RANKS)]
            sent = torch.zeros(sum(sizes), device=DEVICE)
            dist.all_to_all_single(torch.empty_like(sent), sent, sizes, sizes)

        dist.all_reduce(other)
        synchronize()
        call = eager
        if scenario.startswith("graph"):
            graph = torch.cuda.CUDAGraph()
            # PyTorch's watchdog thread asks about events during the capture.
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                eager()
            call = graph.replay
        between = {"all_to_all": all_to_all, "graph_and_eager": lambda: dist.all_reduce(other)}.get(scenario)

        draws, durations_s = random.Random(1), []
        for number in range(TIMED_CALLS):
            if between and number % 10 == 9:
                between()
            synchronize()
            time.sleep(draws.uniform(*LATE_S) if RANK == RANKS - 1 else 0)
            durations_s.append(duration_s(call))
        return timed.numel() * timed.element_size(), durations_s


def duration_s(call):
    """By CUDA events, or by the host's clock where there is no GPU."""
    if not GPUS:
        began_s = time.monotonic()
        call()
        return time.monotonic() - began_s
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000


def main(store, pipe):
    torch.set_num_threads(1)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    if GPUS:
        torch.cuda.set_device(DEVICE)
    if 0 < GPUS < RANKS:
        # NCCL refuses two ranks on one GPU, unless they seem to be on two hosts.
        os.environ.update(NCCL_HOSTID=f"host-{RANK}", NCCL_NET="Socket", NCCL_NVLS_ENABLE="0")
    dist.init_process_group("nccl" if GPUS else "gloo", init_method=f"file://{store}", rank=RANK, world_size=RANKS)
    job, commands = Job(), multiprocessing.connection.Connection(int(pipe))
    while True:
        name, *arguments = commands.recv()
        commands.send(getattr(job, name)(*arguments))


if __name__ == "__main__":
    main(*sys.argv[1:])
