"""One of two ranks, which plays the scenes that are named: `scenes.py NAME...`. It prints what each gives."""

import gc
import hashlib
import os
import sys
import threading
import time
import weakref

import torch
import torch.distributed as dist
import torch.utils.checkpoint
from torch.nn.parallel import DistributedDataParallel

RANK = int(os.environ["RANK"])
LATE_S = 0.3


def be_late():
    time.sleep(LATE_S * RANK)


def make_model():
    torch.manual_seed(0)
    layers = [torch.nn.Linear(16, 16), torch.nn.BatchNorm1d(16), torch.nn.Dropout(), torch.nn.Linear(16, 16)]
    return torch.nn.Sequential(*layers)


def train(model, steps=3, workers=0):
    """Gives a hash of every bit that training has touched."""
    optimizer = torch.optim.Adam(model.parameters())
    for batch in torch.utils.data.DataLoader(torch.randn(4 * steps, 16) + RANK, 4, num_workers=workers):
        loss = model(batch).pow(2).mean()
        be_late()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    state = [*(it.detach().flatten().tolist() for it in model.parameters()), torch.get_rng_state().tolist()]
    return hashlib.sha256(repr(state).encode()).hexdigest()


def each_call():
    one = torch.ones(8)
    for call in [
        lambda: dist.all_reduce(one),
        lambda: dist.all_reduce(one, async_op=True).wait(),
        lambda: dist.broadcast(one, 1),
        lambda: dist.reduce(one, 0),
        lambda: dist.all_gather([one.clone(), one.clone()], one),
        lambda: dist.gather(one, None if RANK else [one.clone(), one.clone()], 0),
        lambda: dist.scatter(one, [one.clone(), one.clone()] if RANK else None, 1),
        lambda: dist.send(one, 0) if RANK else dist.recv(one, 1),
        dist.barrier,
    ]:
        be_late()
        call()
    return one.tolist()


def overlapped():
    """Rank 0 works for most of the time that it would wait."""
    be_late()
    work = dist.all_reduce(torch.ones(8), async_op=True)
    time.sleep(0 if RANK else 2 * LATE_S)
    work.wait()


def in_background():
    thread = threading.Thread(target=dist.all_reduce, args=[torch.ones(8)])
    thread.start()
    thread.join()


def ddp():
    return train(DistributedDataParallel(make_model(), bucket_cap_mb=0.001), workers=1)


def communication_hook():
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

    model = DistributedDataParallel(make_model())
    model.register_comm_hook(None, fp16_compress_hook)
    return train(model)


class Awkward(torch.nn.Module):
    """Has an unused parameter, and a backward pass within the backward pass."""

    def __init__(self):
        super().__init__()
        self.unused, self.layers = torch.nn.Parameter(torch.ones(1)), make_model()

    def forward(self, batch):
        return torch.utils.checkpoint.checkpoint(self.layers, batch.requires_grad_(), use_reentrant=True)


def static_graph():
    return train(DistributedDataParallel(Awkward(), static_graph=True))


def compiled(function, **options):
    """Gives it compiled, and a function that gives Dynamo's counts."""
    import torch._dynamo

    torch._dynamo.reset()
    counts = torch._dynamo.utils.counters
    counts.clear()
    return torch.compile(function, **options), lambda: (dict(counts["stats"]), sum(counts["graph_break"].values()))


def compiled_ddp():
    model, counts = compiled(DistributedDataParallel(make_model()), backend="aot_eager")
    return train(model), counts()


def compiled_step():
    """A call in a graph, one between graphs, and an optimizer."""
    model = make_model()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(batch):
        loss = model(batch).sum()
        loss.backward()
        dist.barrier()
        optimizer.step()
        return loss.detach()

    def reduce(values):
        dist.all_reduce(values := values * 2)
        return values + 1

    whole, _ = compiled(reduce, fullgraph=True, backend=os.environ.get("BACKEND", "aot_eager"))
    broken, counts = compiled(step, backend="aot_eager")
    results = []
    for _ in range(3):
        loss = broken(torch.ones(4, 16))
        be_late()
        results.append(whole(loss).item())
    return results, counts()


def derived_group():
    class Counting(dist.ProcessGroup):
        calls = 0

        def allreduce(self, *args):
            self.calls += 1
            return super().allreduce(*args)

    group, errors = Counting(0, 1), []
    for call in [lambda: group.allreduce([torch.ones(1)]), lambda: group._allgather_base(torch.ones(1), torch.ones(1))]:
        try:
            call()
        except RuntimeError as error:
            errors.append(type(error).__name__)
    return group.calls, errors


def nothing_is_kept():
    group, tensor, model = dist.new_group(), torch.ones(8), DistributedDataParallel(make_model())
    dist.all_reduce(tensor, group=group)
    kept = [weakref.ref(it) for it in (group, model)]
    dist.destroy_process_group(group)
    del group, model
    gc.collect()
    return [it() is None for it in kept]


def many_calls():
    for _ in range(3000):
        dist.all_reduce(torch.ones(1))
    time.sleep(1)


def broken_hook():
    def fail():
        raise ValueError("a bug")

    next(it for it in gc.get_objects() if type(it).__name__ == "Recorder").is_training_thread = fail
    return each_call()


torch.set_num_threads(1)
os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
dist.init_process_group("gloo", init_method=f"file://{os.environ['STORE']}", rank=RANK, world_size=2)
for name in sys.argv[1:]:
    # A call of a size of its own marks the start of each scene.
    dist.broadcast(torch.zeros(777), 0)
    print("gave", name, globals()[name](), flush=True)
dist.broadcast(torch.zeros(777), 0)
time.sleep(0.5)
dist.destroy_process_group()
