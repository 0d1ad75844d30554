"""The model, data and log that the jobs share. Sleeps stand in for GPU time.

STEPS   how many steps to train for, unless the file that STOP names appears first
FAULT   KIND:RANK:FROM_STEP, where KIND is one of
          slow       computes 1.4 times as long
          loader     waits 0.2 s longer for each step's batches
          collects   makes garbage, and collects it, in each step
          hang       stops
          mismatch   makes a call that no other rank does
          size       makes a call of its own size
"""

import gc
import os
import time

import torch
import torch.distributed as dist

RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
STEPS = int(os.environ.get("STEPS", "60"))
KIND, FAULTY_RANK, FROM_STEP = os.environ.get("FAULT", "none:0:0").split(":")
OUT = os.environ["OUT"]
WIDTH, BATCH = 32, 8
COMPUTE_S = 0.36
LOG_EVERY, EVALUATE_EVERY, SAVE_EVERY = 5, 25, 40

torch.set_num_threads(1)
torch.manual_seed(0)
# gloo spins when a wake-up preempts the holder of its lock.
os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
# Loader workers see the step too.
step = torch.zeros(1).share_memory_()
garbage = [[] for _ in range(300_000 if (KIND, int(FAULTY_RANK)) == ("collects", RANK) else 0)]


def has_fault(kind):
    return (kind, RANK) == (KIND, int(FAULTY_RANK)) and step.item() >= int(FROM_STEP)


def compute(seconds):
    time.sleep(seconds * (1.4 if has_fault("slow") else 1))


class Kernel(torch.autograd.Function):
    @staticmethod
    def forward(context, values, seconds):
        context.seconds = seconds
        compute(seconds / 3)
        return values.clone()

    @staticmethod
    def backward(context, gradient):
        compute(2 * context.seconds / 3)
        return gradient, None


class Block(torch.nn.Module):
    def __init__(self, seconds):
        super().__init__()
        self.up, self.down = torch.nn.Linear(WIDTH, 4 * WIDTH), torch.nn.Linear(4 * WIDTH, WIDTH)
        self.seconds = seconds

    def forward(self, values):
        return values + self.down(Kernel.apply(torch.relu(self.up(values)), self.seconds))


def make_model(blocks, passes=1):
    """`passes` through it take a step's time."""
    return torch.nn.Sequential(*(Block(COMPUTE_S / blocks / passes) for _ in range(blocks)))


class Samples(torch.utils.data.Dataset):
    def __init__(self, count, in_step=BATCH, has_workers=False):
        self.inputs = torch.randn(count, WIDTH)
        # Workers run ahead, so theirs must take the whole step too before it shows.
        self.slow_s = (0.2 + has_workers * COMPUTE_S) / in_step

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        if has_fault("loader"):
            time.sleep(self.slow_s)
        return self.inputs[index], self.inputs[index].flip(0)


def for_ever(loader):
    while True:
        yield from loader


def wait_for_lost_file():
    while True:
        time.sleep(1)


class Log:
    """Rank 0 prints when each step ended, and the mean loss now and then."""

    def __init__(self):
        self.is_stopped = False

    def steps(self):
        while step.item() < STEPS and not self.is_stopped:
            yield int(step.item()) + 1

    def end_step(self, loss):
        number = int(step.add_(1).item())
        if has_fault("collects"):
            until_s = time.monotonic() + 0.15
            while time.monotonic() < until_s:
                gc.collect()
        if has_fault("hang"):
            wait_for_lost_file()
        if has_fault("mismatch"):
            dist.broadcast(torch.zeros(3), 0)
        if number % LOG_EVERY == 0:
            sums = [float(loss), os.path.exists(os.environ.get("STOP", ""))] + [0] * 62 * has_fault("size")
            sums = torch.tensor(sums)
            dist.all_reduce(sums)
            self.is_stopped = bool(sums[1] > 0)
            self.print(f"loss {number} {float(sums[0]) / RANKS!r}")
        self.print(f"step {number} {time.time():.4f}")

    @staticmethod
    def print(text):
        if RANK == 0:
            print(text, flush=True)
