"""Records one of the jobs with the hook: `PYTHON record.py FOLDER FAULT SCRIPT [ARGUMENT]`.

It writes FOLDER/timings.csv.gz, with each rank as a host, and prints what the job's own log shows.
"""

import csv
import gzip
import itertools
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
sys.path.append(str(ROOT / "tests/gpu"))

from lines import Listener

COLUMNS = ["host", "rank", "group", "seq", "op", "bytes", "peer", "group_size", "step", "start_s", "duration_s"]
COLUMNS += ["source"]
RANKS, STEPS = 4, 150

folder, fault, script, *arguments = sys.argv[1:]
with tempfile.TemporaryDirectory() as out, Listener(f"{out}/socket") as listener:
    env = {"PYTHONPATH": f"{ROOT}/python:{ROOT}/python/startup", "LAGGARD_TIMINGS_SOCKET": f"{out}/socket"}
    env |= {"LAGGARD_HOOK": "1", "FAULT": fault, "STEPS": str(STEPS), "OUT": out}
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = [*torchrun, f"--nproc-per-node={RANKS}", Path(__file__).with_name("jobs") / script, *arguments]
    log = subprocess.check_output(command, env={**os.environ, **env}, text=True)

calls = [call for rank in range(RANKS) for call in listener.calls(rank)]
first_s = min(call["start_s"] for call in calls)
Path(folder).mkdir(exist_ok=True)
with gzip.open(f"{folder}/timings.csv.gz", "wt", newline="") as file:
    table = csv.DictWriter(file, COLUMNS, extrasaction="ignore", lineterminator="\n")
    table.writeheader()
    for call in calls:
        times = {"start_s": f"{call['start_s'] - first_s:.6f}", "duration_s": f"{call['duration_s']:.6f}"}
        table.writerow({**call, **times, "source": "hook", "host": f"node-{call['rank']}"})

ends_s = [float(time_s) for time_s in re.findall(r"step \d+ (\d+\.\d{4})", log)]
steps_s = [end_s - start_s for start_s, end_s in itertools.pairwise(ends_s)]
last_s = statistics.median(step_s for step_s, end_s in zip(steps_s, ends_s[1:]) if end_s > ends_s[-1] - 60)
shown = {"step_time_s": [round(share * last_s, 3) for share in (0.95, 1.05)]}
if onset := int(fault.split(":")[2]):
    slowdown = statistics.mean(steps_s[onset - 1 :]) / statistics.mean(steps_s[: onset - 1]) - 1
    shown |= {"onset_s": round(ends_s[onset - 1] - first_s, 1), "job_slowdown": round(slowdown, 2)}
print(json.dumps(shown))
