"""DistributedDataParallel, with gradient accumulation and a loader's worker."""

import contextlib

import torch
import torch.distributed as dist
import workload
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, DistributedSampler
from workload import BATCH, Samples

ACCUMULATED = 2

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(workload.make_model(4, ACCUMULATED), bucket_cap_mb=0.04)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
samples = Samples(1 << 15, ACCUMULATED * BATCH, has_workers=True)
batches = workload.for_ever(DataLoader(samples, BATCH, sampler=DistributedSampler(samples), num_workers=1))
held_out = DataLoader(Samples(4 * BATCH), BATCH)
log = workload.Log()
for step in log.steps():
    for part in range(ACCUMULATED):
        inputs, targets = next(batches)
        with model.no_sync() if part < ACCUMULATED - 1 else contextlib.nullcontext():
            loss = mse_loss(model(inputs), targets)
            loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    log.end_step(loss.detach())
    if step % workload.EVALUATE_EVERY == 0:
        with torch.no_grad():
            dist.all_reduce(sum(mse_loss(model(inputs), targets) for inputs, targets in held_out))
    if step % workload.SAVE_EVERY == 0:
        if workload.RANK == 0:
            torch.save([model.module.state_dict(), optimizer.state_dict()], f"{workload.OUT}/checkpoint.pt")
        dist.barrier()
dist.barrier()
dist.destroy_process_group()
