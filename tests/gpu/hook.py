"""Runs the PyTorch hook. The job must live, its times must be right, and it must cost little."""

import os
import time
from pathlib import Path

import overhead
from lines import Listener
from plugin import AGREEING_SHARE, RELATIVE_SLACK, SLACK_S
from rig import CannotRun, Job

PYTHON = Path(__file__).resolve().parents[2] / "python"
# The hook sends twice a second.
SETTLE_S = 1.5
STEPS = 10
# The cost is that of this many calls in a step of this length.
CALLS, STEP_S = 100, 0.2
MAX_ROUNDS = 30


def check(rig, report):
    path = rig.path("socket")
    search = [str(PYTHON), str(PYTHON / "startup"), *filter(None, [os.environ.get("PYTHONPATH")])]
    settings = {"PYTHONPATH": ":".join(search), "PYTHONDONTWRITEBYTECODE": "1", "LAGGARD_HOOK": "1"}
    plain = rig.plain_job()
    listener = rig.cleanups.enter_context(Listener(path))
    job = Job(rig, lambda rank: {**settings, "LAGGARD_TIMINGS_SOCKET": str(path)})

    def run(*command):
        listener.lines.clear()
        answers = job.ask(*command)
        time.sleep(SETTLE_S)
        return answers

    run("train", STEPS, 2, 0)
    reductions = sum(call["op"] == "all_reduce" for call in listener.calls(0))
    steps = sum(note.get("steps", 0) for note in listener.notes(0))
    report.judge("hook DDP", reductions == steps == STEPS, f"{reductions} reductions and {steps} steps of {STEPS}")

    for rank, (size, events_s) in enumerate(run("calls", "eager")):
        times_s = [call["duration_s"] for call in listener.calls(rank) if call["bytes"] == size]
        agreeing = sum(abs(ours - true) <= SLACK_S + RELATIVE_SLACK * true for ours, true in zip(times_s, events_s))
        passed = len(times_s) == len(events_s) and agreeing >= AGREEING_SHARE * len(events_s)
        report.judge(f"hook eager rank {rank}", passed, f"{len(times_s)} of {len(events_s)} timed, {agreeing} rightly")

    ratios = []
    while len(ratios) < min(MAX_ROUNDS, rig.args.rounds):
        without_s, with_s = (it.ask("issue", 10 * CALLS)[0] / 10 for it in (plain, job))
        ratios.append(1 + (with_s - without_s) / STEP_S)
    overhead.judge(report, "overhead of the hook", ratios)

    if report.machine["backend"] == "gloo":
        raise CannotRun("gloo has no graphs")
    run("calls", "graph")
    is_declared = any(note.get("untimed") == "unseen_calls" for note in listener.notes(0))
    report.judge("hook graph", is_declared, f"the capture survived; its calls are declared untimed: {is_declared}")
