"""FSDP2 with the argument `fsdp`, and tensor parallelism with `tp`."""

import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import workload
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader, DistributedSampler
from workload import BATCH, Samples

dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (workload.RANKS,))
model, samples = workload.make_model(4), Samples(1 << 15)
if sys.argv[1] == "fsdp":
    for block in [*model, model]:
        fully_shard(block, mesh=mesh)
    sampler = DistributedSampler(samples)
else:
    for block in model:
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    sampler = None
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
batches = workload.for_ever(DataLoader(samples, BATCH, sampler=sampler))
held_out = DataLoader(Samples(2 * BATCH), BATCH)
log = workload.Log()
for step in log.steps():
    inputs, targets = next(batches)
    loss = mse_loss(model(inputs), targets)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    log.end_step(loss.detach())
    if step % workload.EVALUATE_EVERY == 0:
        with torch.no_grad():
            dist.all_reduce(torch.tensor(sum(float(mse_loss(model(inputs), targets)) for inputs, targets in held_out)))
    if step % workload.SAVE_EVERY == 0:
        dcp.save(model.state_dict(), checkpoint_id=f"{workload.OUT}/checkpoint-{step}")
dist.barrier()
dist.destroy_process_group()
