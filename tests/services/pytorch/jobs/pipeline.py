"""`torch.distributed.pipelining`: a stage on each rank, and one forward pass for each backward."""

import torch
import torch.distributed as dist
import workload
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader
from workload import BATCH, RANK, RANKS, Samples

MICRO_BATCHES = 8

dist.init_process_group("gloo")
model = workload.make_model(1, MICRO_BATCHES)
schedule = Schedule1F1B(PipelineStage(model, RANK, RANKS, torch.device("cpu")), MICRO_BATCHES, loss_fn=mse_loss)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
batches = workload.for_ever(DataLoader(Samples(1 << 15, BATCH * MICRO_BATCHES), BATCH * MICRO_BATCHES))
held_out = DataLoader(Samples(BATCH * MICRO_BATCHES), BATCH * MICRO_BATCHES)


def run(method, inputs, targets):
    losses = []
    method(*([inputs] if RANK == 0 else []), **({"target": targets, "losses": losses} if RANK == RANKS - 1 else {}))
    return sum(float(loss.detach()) for loss in losses)


log = workload.Log()
for step in log.steps():
    loss = run(schedule.step, *next(batches))
    optimizer.step()
    optimizer.zero_grad()
    log.end_step(loss)
    if step % workload.EVALUATE_EVERY == 0:
        with torch.no_grad():
            for batch in held_out:
                run(schedule.eval, *batch)
    if step % workload.SAVE_EVERY == 0:
        torch.save(model.state_dict(), f"{workload.OUT}/stage-{RANK}.pt")
dist.barrier()
dist.destroy_process_group()
