"""Trains for a minute with no plugin, and checks what the agent sampled and the analyzer made of it."""

import collections
import json
import random
import statistics
import threading
import time

import smi
import values
from rig import HOST, CannotRun, fetch

# A step computes for two thirds of its time, and then waits as if for its next batch.
STEP_S, COMPUTE_S, STEPS = 0.9, 0.6, 70
STEP_TOLERANCE = 0.05
# A sixth of the agent's period. Scrapes at about its own rate would beat against it, and distort the wave.
SCRAPE_S = 0.02
# The columns of the GPU table that `laggard analyze` reads, each with its reading and scale.
COLUMNS = {
    "power_w": ("power_watts", 1),
    "sm_clock_mhz": ("sm_clock_hertz", 1e-6),
    "temperature_c": ("temperature_celsius", 1),
    "utilization": ("utilization_ratio", 1),
    "sm_active": ("sm_active_ratio", 1),
    "tensor_active": ("tensor_active_ratio", 1),
    "throttle_reasons": ("throttle_reasons", 1),
}


class Samples:
    def __init__(self, report, gpu):
        self.report, self.gpu = report, gpu
        self.series = {source: collections.defaultdict(list) for source in ["agent", "nvidia-smi"]}
        self.done = threading.Event()
        self.query_s = None

    def add(self, source, readings):
        time_s = round(time.time(), 3)
        for name, value in readings.items():
            self.series[source][name].append((time_s, value))
            self.report.row("values", time_s=time_s, source=source, quantity=name, value=value)

    def scrape(self, agent):
        """Keeps each of the agent's samples once. Its time in NVML grows with every one."""
        readings = values.parse_metrics(fetch(f"{agent}/metrics")).get(self.gpu, {})
        before_s, self.query_s = self.query_s, readings.pop("query_seconds_total", None)
        if self.query_s == before_s:
            return
        self.add("agent", values.split_mask(readings))
        cells = {
            column: f"{readings[name] * scale:.9g}" if name in readings else ""
            for column, (name, scale) in COLUMNS.items()
        }
        self.report.row("gpu", host=HOST, gpu=0, time_s=round(time.time(), 3), **cells)

    def follow_smi(self):
        # Random pauses keep the readings from falling in step with the job.
        while not self.done.wait(random.uniform(0, 0.4)):
            text, readings = smi.read(self.gpu)
            self.add("nvidia-smi", readings)
            (self.report.folder / "nvidia-smi.xml").write_text(text)


def check(rig, report):
    laggard = rig.start_laggard()
    job = rig.plain_job()
    batches = job.batches_for(COMPUTE_S)
    gpus = values.parse_metrics(fetch(f"{laggard.agent}/metrics"))
    gpu = job.facts[0].get("uuid") or next(iter(gpus), None)
    if gpu is None:
        raise CannotRun("neither PyTorch nor the agent finds a GPU")
    report.machine["driver"] = smi.ask("--query-gpu=driver_version", "--format=csv,noheader", "-i", gpu).strip()

    samples, activity = Samples(report, gpu), rig.path("activity")
    follower = threading.Thread(target=samples.follow_smi)
    job.tell("train", STEPS, batches, STEP_S)
    with open(activity, "w") as file, rig.scope():
        if report.machine["driver"]:
            rig.start(*smi.activity_command(gpu), stdout=file)
        follower.start()
        try:
            while not job.has_answered() and rig.left_s():
                samples.scrape(laggard.agent)
                time.sleep(SCRAPE_S)
        finally:
            samples.done.set()
            follower.join()
    for line in activity.read_text().splitlines():
        samples.add("nvidia-smi", smi.parse_activity(line))
    steps = job.answers()[0]
    jobs = json.loads(fetch(f"{laggard.analyzer}/api/v1/jobs"))["jobs"]

    for start_s, duration_s in steps:
        report.row("steps", arm="load", round=0, start_s=start_s, duration_s=duration_s)
    values.check(report, samples.series["agent"], samples.series["nvidia-smi"])
    check_verdict(report, jobs, statistics.median(duration_s for _, duration_s in steps))


def check_verdict(report, jobs, true_s):
    job = jobs[0] if jobs else {"step_time_s": None, "suspects": [], "summary": "the analyzer has no job"}
    estimate_s = job["step_time_s"]
    close = estimate_s is not None and abs(estimate_s / true_s - 1) <= STEP_TOLERANCE
    detail = f"{estimate_s} s from counters, against {true_s:.4f} s"
    report.judge("step time", close, detail, estimate_s=estimate_s, true_s=true_s)
    report.judge("no suspect", bool(jobs) and not job["suspects"], job["summary"])
