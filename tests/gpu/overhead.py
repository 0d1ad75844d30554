"""Measures what the agent and the plugin add to a step.

Two copies of the job take turns, one with the plugin. The agent is stopped for the turns without it.
Each round has every arm once, in a random order, so that drift in the GPU's speed favours none.
"""

import math
import random
import signal
import statistics
import time

from rig import Job, fetch

TARGET = 0.003
# A turn is as long as the agent's slower period of reading, so that it holds its share of that too.
STEP_S, STEPS_IN_A_TURN = 0.2, 12
# The agent catches up after a stop during this, which is not counted.
WARMING_STEPS = 1
FEWEST_ROUNDS = 3
# Student's t for a two-sided 95% interval, from these degrees of freedom on.
STUDENT_T = {2: 4.303, 3: 3.182, 4: 2.776, 5: 2.571, 7: 2.365, 10: 2.228, 15: 2.131, 20: 2.086, 30: 2.042}


def interval(ratios):
    """The mean of the rounds' overheads, and the ends of its 95% confidence interval."""
    mean = statistics.fmean(ratios) - 1
    student_t = STUDENT_T[max(freedom for freedom in STUDENT_T if freedom < len(ratios))]
    half = student_t * statistics.stdev(ratios) / math.sqrt(len(ratios))
    return mean, mean - half, mean + half


def judge(report, title, ratios):
    if len(ratios) < FEWEST_ROUNDS:
        return report.not_run(title, f"there was time for only {len(ratios)} rounds")
    mean, low, high = interval(ratios)
    figures = {"mean": mean, "low": low, "high": high, "rounds": len(ratios)}
    detail = f"{mean:+.2%}, between {low:+.2%} and {high:+.2%}, against a target of {TARGET:.1%}"
    if low < TARGET <= high:
        report.not_run(title, f"too noisy to tell: {detail}", **figures)
    else:
        report.judge(title, high < TARGET, detail, **figures)


def check(rig, report):
    laggard = rig.start_laggard()
    plain = rig.plain_job()
    profiled = Job(rig, lambda rank: rig.plugin_settings(laggard.timings, True))
    batches = plain.batches_for(STEP_S)
    profiled.ask("train", STEPS_IN_A_TURN, batches, 0)
    arms = {"off": (plain, signal.SIGSTOP), "agent": (plain, signal.SIGCONT), "both": (profiled, signal.SIGCONT)}
    means_s, round_s, draws = {arm: [] for arm in arms}, 0, random.Random(1)
    for number in range(rig.args.rounds):
        if rig.left_s() < 2 * round_s:
            break
        began_s = time.monotonic()
        for arm in draws.sample(list(arms), len(arms)):
            job, agent_signal = arms[arm]
            laggard.process.send_signal(agent_signal)
            steps = job.ask("train", WARMING_STEPS + STEPS_IN_A_TURN, batches, 0)[0][WARMING_STEPS:]
            means_s[arm].append(statistics.fmean(duration_s for _, duration_s in steps))
            for start_s, duration_s in steps:
                report.row("steps", arm=arm, round=number, start_s=start_s, duration_s=duration_s)
        round_s = time.monotonic() - began_s

    laggard.process.send_signal(signal.SIGCONT)
    metrics = fetch(f"{laggard.agent}/metrics").splitlines()
    read_a_gpu = any(line.startswith("laggard_agent_gpu_query_seconds_total") for line in metrics)
    calls = (line for line in metrics if line.startswith("laggard_agent_calls_total") and '"nccl"' in line)
    took_calls = any(float(line.split()[-1]) for line in calls)
    for arm, title, worked, idle in [
        ("agent", "overhead of the agent", read_a_gpu, "the agent read no GPU"),
        ("both", "overhead of the agent and the plugin", took_calls, "the plugin gave the agent no call"),
    ]:
        if worked:
            judge(report, title, [on / off for on, off in zip(means_s[arm], means_s["off"])])
        else:
            report.not_run(title, idle)
