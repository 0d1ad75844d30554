"""Runs the plugin under the real NCCL. The job must live, and each time that it gives must be right."""

import itertools
import time

import ring
from rig import CannotRun, Died, Job

# In all but the first, NCCL is known to give stale times. There the plugin may say that it has none.
SCENARIOS = ["eager", "graph", "graph_and_eager", "all_to_all"]
# CUDA events also span the kernel's launch and, on a shared GPU, the other rank's turn of about 2 ms.
SLACK_S, RELATIVE_SLACK = 0.005, 0.05
# The host may be held up between an event and its call.
AGREEING_SHARE = 0.9
# NCCL's proxy thread reports a call soon after its kernel ends.
SETTLE_S = 0.5


def judge(scenario, seen, size, events_s):
    """Whether one rank's ring agrees with its CUDA events, and how."""
    times_s = [duration_s for bytes_, _, duration_s in seen.all_reduces if bytes_ == size]
    agreeing = sum(abs(ours - true) <= SLACK_S + RELATIVE_SLACK * true for ours, true in zip(times_s, events_s))
    excused = scenario != "eager" and seen.untimed > 0 and len(times_s) < len(events_s)
    passed = (len(times_s) == len(events_s) or excused) and agreeing >= AGREEING_SHARE * len(times_s)
    detail = f"{len(times_s)} of {len(events_s)} calls timed, {agreeing} rightly; {seen.untimed} declared untimed"
    return passed, detail, times_s


def check(rig, report):
    if rig.why_one_rank:
        raise CannotRun(f"NCCL has no events for a single rank, and {rig.why_one_rank}")
    for scenario in SCENARIOS:
        try:
            with rig.scope():
                check_scenario(rig, report, scenario)
        except CannotRun as why:
            report.not_run(f"plugin {scenario}", str(why))


def check_scenario(rig, report, scenario):
    if scenario.startswith("graph") and report.machine.get("backend") == "gloo":
        raise CannotRun("gloo has no graphs")
    paths = [rig.path("ring") for _ in range(rig.ranks)]
    listeners = [rig.cleanups.enter_context(ring.listen(path)) for path in paths]
    try:
        job = Job(rig, lambda rank: rig.plugin_settings(paths[rank], scenario != "all_to_all"))
        answers = job.ask("calls", scenario)
    except Died as why:
        try:
            Job(rig, lambda rank: {}).ask("calls", scenario)
        except Died:
            raise CannotRun("the job fails without the plugin too; see log.txt") from why
        return report.judge(f"plugin {scenario}", False, f"with the plugin, and only with it, {why}")

    time.sleep(SETTLE_S)
    for rank, (listener, (size, events_s)) in enumerate(zip(listeners, answers)):
        title, seen, times_s = f"plugin {scenario} rank {rank}", ring.read(listener), []
        if seen is None:
            report.not_run(
                title, f"{report.machine['backend']} did not load the plugin, which needs NCCL 2.27 or later"
            )
        elif seen.off:
            report.not_run(title, f"the job ran well, with the plugin off because {seen.off}")
        else:
            passed, detail, times_s = judge(scenario, seen, size, events_s)
            report.judge(title, passed, detail)
        for number, (true_s, ours_s) in enumerate(itertools.zip_longest(events_s, times_s)):
            report.row("calls", scenario=scenario, rank=rank, call=number, events_s=true_s, plugin_s=ours_s)
