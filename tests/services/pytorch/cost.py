"""Measures what the hook adds to a call, sending included: `PYTHON tests/services/pytorch/cost.py`.

A process with the hook and one without take turns, on a gloo group of one rank and on one core, so
that the reporting thread's time counts too. The receiver runs on another core.
"""

import os
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

# Each pair of processes differs a little by chance, so the interval is over pairs.
PAIRS, ROUNDS, STEPS, CALLS, STEP_S = 8, 4, 100, 100, 0.2


def play(kind):
    import torch
    import torch.distributed as dist
    from torch.distributed import _functional_collectives as functional

    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    model, values = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4)), torch.ones(4)
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    call = {"blocking": dist.all_reduce, "functional": lambda it: functional.all_reduce(it, "sum", "0").wait()}[kind]
    for _ in sys.stdin:
        began_s = time.process_time()
        for batch in torch.utils.data.DataLoader(torch.ones(STEPS, 4)):
            model(batch).sum().backward()
            for _ in range(CALLS):
                call(values)
            optimizer.step()
        # The hook sends twice a second.
        time.sleep(0.55)
        print((time.process_time() - began_s) / STEPS, flush=True)


def extra_s(kind, path):
    python = Path(__file__).resolve().parents[3] / "python"
    env = {**os.environ, "PYTHONPATH": f"{python}:{python}/startup", "LAGGARD_TIMINGS_SOCKET": path}
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    command = ["taskset", "-c", "0", "chrt", "--batch", "0", sys.executable, __file__, kind]
    pair = [subprocess.Popen(command, env={**env, "LAGGARD_HOOK": on}, **options) for on in "01"]

    def step_s(process):
        process.stdin.write("\n")
        return float(next(line for line in process.stdout if line[0].isdigit()))

    rounds = [[step_s(process) for process in pair] for _ in range(ROUNDS + 1)][1:]
    for process in pair:
        process.communicate()
    return statistics.mean(with_s - without_s for without_s, with_s in rounds)


def measure(kind, path):
    pairs_s = [extra_s(kind, path) for _ in range(PAIRS)]
    mean_s, error_s = statistics.mean(pairs_s), 2 * statistics.stdev(pairs_s) / PAIRS**0.5
    print(f"{kind}: {1e6 * mean_s:.0f} ± {1e6 * error_s:.0f} µs a step, {mean_s / STEP_S:.2%} of {STEP_S} s")


def main():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as agent:
        agent.bind(f"{folder}/socket")
        os.sched_setaffinity(0, {1})
        threading.Thread(target=lambda: all(iter(lambda: agent.recv(1 << 20), b"")), daemon=True).start()
        for kind in ["blocking", "functional"]:
            measure(kind, agent.getsockname())


if __name__ == "__main__":
    play(sys.argv[1]) if sys.argv[1:] else main()
