"""Times `laggard analyze` on a folder of profiler traces, beside Holistic Trace Analysis loading the same.

traces.py LAGGARD PYTHON FOLDER    PYTHON has HolisticTraceAnalysis installed
"""

import os
import statistics
import subprocess
import sys
import time

RUNS = 3
LOAD = "import sys; from hta.trace_analysis import TraceAnalysis; TraceAnalysis(trace_dir=sys.argv[1])"


def measure(command):
    """Seconds on the clock and of the processor, its children's included, and the peak MiB of one process."""
    began = time.monotonic()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command[0]} failed")
    return time.monotonic() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main():
    laggard, python, folder = sys.argv[1:]
    print("| Program | Clock, s | Processor, s | Peak MiB |\n|---|---|---|---|")
    for name, command in [("Laggard", [laggard, "analyze", folder]), ("HTA", [python, "-c", LOAD, folder])]:
        wall_s, cpu_s, mib = map(statistics.median, zip(*(measure(command) for _ in range(RUNS)), strict=True))
        print(f"| {name} | {wall_s:.2f} | {cpu_s:.2f} | {mib:.0f} |")


if __name__ == "__main__":
    main()
