"""One rank of a job with 100 ms steps, which logs its collectives as NCCL Inspector or CoMMA would.

Usage: other_plugin.py inspector|comma FILE RANK SIZE SLOW_RANK START_S
"""

import itertools
import json
import os
import random
import sys
import time

BYTES = 1 << 22
# The file is renamed and begun again after this many calls.
ROTATE_EVERY = 70


def inspector(rank, size, seq, _start_us, duration_us):
    """The default output, which has no start times."""
    return {
        "header": {"id": "0x1f", "rank": rank, "n_ranks": size, "nnodes": size},
        "metadata": {"hostname": "container", "pid": 1, "dump_timestamp_us": time.time_ns() // 1000},
        "coll_perf": {
            "coll": "AllReduce",
            "coll_sn": seq,
            "coll_msg_size_bytes": BYTES,
            "coll_exec_time_us": duration_us,
            "coll_timing_source": "kernel_gpu",
        },
    }


def comma(rank, _size, seq, start_us, duration_us):
    call = {"name": "AllReduce", "cat": "COLL", "ph": "X", "comm_hash": "0x2f", "rank": rank, "seq_num": seq}
    return {**call, "ts": start_us, "dur": duration_us, "child_dur": duration_us, "args": {"size": BYTES}}


def main(plugin, path, *numbers):
    rank, size, slow, step_s = map(int, numbers)
    line = {"inspector": inspector, "comma": comma}[plugin]
    # Every rank draws the same timeline.
    noise = random.Random(1)
    for first in itertools.count(0, ROTATE_EVERY):
        with open(path, "w", buffering=1) as file:
            for seq in range(first, first + ROTATE_EVERY):
                computing_s = [(0.104 if other == slow else 0.08) + noise.uniform(0, 0.002) for other in range(size)]
                start_s = step_s + computing_s[rank]
                step_s += max(computing_s) + 0.02
                time.sleep(max(0, step_s - time.time()))
                call = line(rank, size, seq, int(start_s * 1e6), int((step_s - start_s) * 1e6))
                print(json.dumps(call), file=file)
        os.rename(path, f"{path}.1")


if __name__ == "__main__":
    main(*sys.argv[1:])
