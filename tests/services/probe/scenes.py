"""Checks of the probe's loads that need a planted fault inside the process. Usage: scenes.py DIR"""

import itertools
import sys
from pathlib import Path
from unittest import mock

import torch
from laggard_probe import bench, devices, timing

real_mm = torch.mm


def wrong_results(mm):
    with mock.patch.object(torch, "mm", mm):
        return bench.Bench(False, 0, 1).measure("matmul", 0.2, {})["wrong"]


def flips_once(left, right, out=None, calls=itertools.count(1)):  # noqa: B008
    product = real_mm(left, right, out=out)
    # The first call makes the product that the others are compared with.
    product[0, 0] += next(calls) == 1 + bench.PRODUCTS
    return product


def check_results():
    assert wrong_results(real_mm) == 0
    assert wrong_results(flips_once) == 1
    always_wrong = bench.Bench(False, 0, 1)
    always_wrong.dtype = torch.float64
    with mock.patch.object(torch, "mm", lambda a, b, out=None: real_mm(a, b, out=out).add_(a.dtype == torch.float64)):
        assert always_wrong.measure("matmul", 0.2, {})["wrong"] == 1


def check_heat(seconds):
    """A device that halves its speed in the middle of the test is judged at that speed, and ends on time."""
    now_s = [0.0]

    def call():
        now_s[0] += 0.001 if now_s[0] < 0.47 * seconds else 0.002

    with mock.patch.object(timing.time, "perf_counter", lambda: now_s[0]):
        rates = timing.rates(call, lambda start_s: now_s[0] - start_s, seconds, bench.JUDGED_HOT)
    assert len(rates) >= 7 and all(abs(rate - 500) < 1 for rate in rates), rates
    assert now_s[0] < seconds + 3, now_s


def check_ports(sysfs):
    def pci(path):
        (sysfs / "devices" / path).mkdir(parents=True)
        return sysfs / "devices" / path

    for name, path in [("mlx5_0", "pci0/a/b/nic"), ("mlx5_1", "pci0/a/c/nic"), ("mlx5_2", "pci0/a/c/twin")]:
        (sysfs / "class/infiniband" / name).mkdir(parents=True)
        (sysfs / "class/infiniband" / name / "device").symlink_to(pci(path))
    found = [devices.nearest_port(pci(path), sysfs) for path in ["pci0/a/b/gpu", "pci0/a/c/gpu", "pci1/gpu"]]
    assert found == ["mlx5_0", None, None], found


check_results()
for seconds in [15, 60, 1190, 1200]:
    check_heat(seconds)
check_ports(Path(sys.argv[1]).resolve())
