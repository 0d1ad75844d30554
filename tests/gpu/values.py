"""Compares the agent's readings with `nvidia-smi`'s. A series is a list of times and values."""

import math
import re
import statistics

import smi

# The two read at different moments, so levels are compared by their means. These may differ by this
# share, by the slack below in the quantity's own unit, and by chance.
RELATIVE_SLACK = 0.05
SLACK = {"ratio": 0.03, "throttle_reasons": 0.03, "celsius": 1}
STANDARD_ERRORS = 4
FEWEST_READINGS = 10
# The agent reads a counter every 2.5 s, and `nvidia-smi` takes a while to answer.
STALE_S = 4
# These describe the GPU, or count XIDs, which nothing harmless can provoke.
NOT_READINGS = {"info", "job_info", "xid_errors_total"}


def parse_metrics(text):
    """Each GPU's readings, by its UUID."""
    gpus = {}
    for name, labels, value in re.findall(r"^laggard_agent_gpu_(\w+)\{(.*)\} (\S+)$", text, re.MULTILINE):
        labels = dict(re.findall(r'(\w+)="([^"]*)"', labels))
        if name not in NOT_READINGS:
            kinds = [labels[key] for key in labels.keys() - {"host", "gpu", "uuid"}]
            gpus.setdefault(labels["uuid"], {})[" ".join([name, *kinds])] = float(value)
    return gpus


def split_mask(readings):
    """Gives each reason of throttling as a reading of its own."""
    readings = dict(readings)
    if (mask := readings.pop("throttle_reasons", None)) is not None:
        readings |= {f"throttle_reasons {name}": int(int(mask) & bit > 0) for name, bit in smi.THROTTLE_REASONS.items()}
    return readings


def compare_levels(name, ours, theirs):
    series = [[value for _, value in readings] for readings in (ours, theirs)]
    our_mean, their_mean = map(statistics.fmean, series)
    chance = STANDARD_ERRORS * math.sqrt(sum(statistics.variance(values) / len(values) for values in series))
    allowed = RELATIVE_SLACK * their_mean + chance + sum(slack for word, slack in SLACK.items() if word in name)
    detail = f"a mean of {our_mean:.4g} against {their_mean:.4g}, where {allowed:.2g} is allowed"
    return abs(our_mean - their_mean) <= allowed, detail


def compare_counts(ours, theirs):
    """Each reading must lie between `nvidia-smi`'s before and after it."""
    compared = 0
    for time_s, value in ours:
        before = [count for at_s, count in theirs if at_s < time_s - STALE_S]
        after = [count for at_s, count in theirs if at_s > time_s + STALE_S]
        if before and after:
            compared += 1
            # `nvidia-smi` rounds times to a microsecond.
            if not before[-1] - 1e-5 <= value <= after[0] + 1e-5:
                return False, f"{value:.9g} is not between {before[-1]:.9g} and {after[0]:.9g}"
    return compared > 0, f"{compared} readings agree, the last at {ours[-1][1]:.9g}"


def check(report, ours, theirs):
    """Both map a quantity to its series."""
    for name in dict.fromkeys([*smi.QUANTITIES, *sorted(ours)]):
        title, our_series, their_series = f"value {name}", ours.get(name, []), theirs.get(name, [])
        if len(their_series) < FEWEST_READINGS:
            report.not_run(title, "nvidia-smi does not give it" if our_series else "neither gives it")
        elif len(our_series) < FEWEST_READINGS:
            report.judge(title, False, "nvidia-smi gives it and the agent does not")
        elif "_total" in name or name.startswith("remapped_rows"):
            report.judge(title, *compare_counts(our_series, their_series))
        else:
            report.judge(title, *compare_levels(name, our_series, their_series))
