"""One of four ranks over gloo, in pairs and in groups of replicas, of which rank 3 goes wrong in the fifth step.

hang.py FOLDER RANK FAULT    leaves its Flight Recorder dump in FOLDER, in both forms. FAULT is stays-away or dies
"""

import contextlib
import datetime
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

folder, rank, fault = Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=4)
groups = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3], [0, 2], [1, 3])]
pair, replicas = groups[rank // 2], groups[2 + rank % 2]

with contextlib.suppress(RuntimeError):
    for step in range(6):
        if step == 4:
            for group in (pair, replicas):
                dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=5), group)
        if (step, rank, fault) == (4, 3, "dies"):
            os._exit(0)
        if (step, rank, fault) == (4, 3, "stays-away"):
            break
        dist.all_reduce(torch.ones(512), group=pair)
        dist.all_reduce(torch.ones(1024), group=replicas)
        dist.barrier()

# gloo tells the recorder that a call is over only after it has told the caller.
time.sleep(0.5)
(folder / f"trace_{rank}").write_bytes(torch._C._distributed_c10d._dump_fr_trace())
(folder / f"trace_{rank}.json").write_bytes(torch._C._distributed_c10d._dump_fr_trace_json())
# A rank that stays away is still there when the others time out.
while fault == "stays-away" and len(list(folder.glob("trace_*.json"))) < 4:
    time.sleep(0.1)
os._exit(0)
