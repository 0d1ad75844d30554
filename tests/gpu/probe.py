"""Runs `laggard probe` alone. It must refuse a GPU with a job, finish on an idle one, and repeat itself."""

import json
import time

from rig import CannotRun

# Two quick runs of one host, each with the time to load PyTorch.
NEEDED_S = 70
# `laggard probe` lets a device pass within this share of its earlier results.
TOLERANCE = 0.1
# NVML goes on showing a job's utilisation for up to a second.
SETTLE_S = 2


def run(rig, *options):
    output = rig.path("probe")
    with output.open("w") as file:
        command = ["probe", "--json", "--python", rig.args.python, "--history", rig.scratch / "probes", *options]
        process = rig.start(rig.built("laggard"), *command, stdout=file)
    rig.wait(process)
    (result,) = json.loads(output.read_text())["hosts"]
    return result


def check(rig, report):
    with rig.scope():
        rig.plain_job()
        has_gpu = report.machine["backend"] != "gloo"
        if has_gpu:
            busy = run(rig)
            report.judge("probe refuses a job's GPU", busy["trouble"] == "busy", " ".join(busy["findings"]))
        else:
            report.not_run("probe refuses a job's GPU", "PyTorch has no GPU")
    if rig.left_s() < NEEDED_S:
        raise CannotRun("no time is left")
    time.sleep(SETTLE_S)
    results = [run(rig, *([] if has_gpu else ["--cpu"])) for _ in range(2)]
    rates = [
        {(it["test"], it["device"]): it["rate"]["per_s"] for it in result["measurements"] if it["rate"]}
        for result in results
    ]
    for number, of_run in enumerate(rates):
        for (test, device), per_s in of_run.items():
            report.row("probe", run=number, test=test, device=device, per_s=per_s)
    exact = [it["outcome"] for result in results for it in result["measurements"] if it["test"] == "equal_results"]
    ran = {test for test, _ in rates[1]} >= {"matmul", "memory", "to_device", "from_device"}
    findings = " ".join(finding for result in results for finding in result["findings"])
    report.judge("probe", ran and set(exact) == {"pass"}, f"{len(rates[1])} rates. {findings}")
    if not has_gpu:
        report.not_run("probe repeats itself", "a processor that others share does not")
        return
    change = max(abs(rates[1].get(key, 0) / first - 1) for key, first in rates[0].items())
    report.judge("probe repeats itself", change < TOLERANCE, f"the rates changed by {change:.1%} at most")
