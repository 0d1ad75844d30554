"""A benchmark: what following a fleet through Prometheus costs. docs/prometheus.md has the command."""

import os
import re
import time
from pathlib import Path

from harness import fetch
from prometheus.exporters import PROMETHEUS, ScrapedTest

HOSTS = int(os.environ.get("LAGGARD_HOSTS", "1024"))
JOB_HOSTS = 32
WINDOW_S, MEASURE_S = 600, 180


def cpu_s(process):
    fields = Path(f"/proc/{process.pid}/stat").read_text().rsplit(")", 1)[1].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def served(metric):
    found = re.search(rf'^{metric}{{handler="/api/v1/query"}} (\S+)', fetch(f"{PROMETHEUS}/metrics"), re.MULTILINE)
    return float(found[1]) if found else 0.0


def rates(*probes):
    before = [probe() for probe in probes]
    time.sleep(MEASURE_S)
    return [(probe() - then) / MEASURE_S for probe, then in zip(probes, before, strict=True)]


class Cost(ScrapedTest):
    def test_cost(self):
        def workload(host):
            return {"pod": f"run{host // JOB_HOSTS}-worker-{host % JOB_HOSTS}", "namespace": "ml", "container": "main"}

        self.start_exporters(30, workload).update(range(5, HOSTS, 8 * JOB_HOSTS))
        prometheus = self.start_prometheus(HOSTS, 15)
        time.sleep(WINDOW_S - MEASURE_S)
        (alone,) = rates(lambda: cpu_s(prometheus))

        analyzer = self.start_analyzer(f"[prometheus]\nurl = '{PROMETHEUS}'\n", detect="")
        self.wait_for("the suspects", self.suspects, 300)
        time.sleep(60)
        ours, theirs, queries, size = rates(
            lambda: cpu_s(analyzer),
            lambda: cpu_s(prometheus),
            lambda: served("prometheus_http_response_size_bytes_count"),
            lambda: served("prometheus_http_response_size_bytes_sum"),
        )
        peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{analyzer.pid}/status").read_text())
        print(f"{HOSTS} hosts: Laggard {ours:.3f} cores and {int(peak[1]) / 1024:.0f} MiB, naming {self.suspects()}")
        print(f"Prometheus {alone:.3f} cores alone and {theirs:.3f} followed: {queries:.2f} queries and")
        print(f"{size / 1e6:.1f} MB a second")
