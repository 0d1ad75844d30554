"""Answers `laggard probe`: one line of JSON in, one out. `analyzer/src/probe/python.rs` is the other end.

This process never touches a device, so it cannot hang on one, and may fork.
"""

from __future__ import annotations

import importlib
import json
import os
import sys
from typing import Any

from .worker import Worker, ask_all, describe_error


class Host:
    def __init__(self) -> None:
        # Loaded once here, and not by every worker.
        importlib.import_module("torch")
        self.devices: list[Worker] = []
        self.store = Worker("laggard_probe.groups", "Store")

    def describe(self, use_cpu: bool, timeout_s: float) -> Any:
        """What devices there are. None of them is opened."""
        surveyor = Worker("laggard_probe.devices", "Survey")
        (answer,) = ask_all([(surveyor, "describe", {"use_cpu": use_cpu})], timeout_s)
        surveyor.kill()
        return answer

    def open(self, is_gpu: bool, count: int, timeout_s: float) -> Any:
        self.devices = [Worker("laggard_probe.bench", "Bench", is_gpu, index, count) for index in range(count)]
        store, *devices = ask_all([(worker, "open", {}) for worker in [self.store, *self.devices]], timeout_s)
        return {"done": {"store": store, "devices": devices}}

    def measure(self, timeout_s: float, **order: Any) -> Any:
        return {"done": ask_all([(worker, "measure", order) for worker in self.devices], timeout_s)}


def main() -> None:
    # Libraries print to standard output, which must not get between the answers.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    try:
        host = Host()
    except Exception as error:
        print(json.dumps({"failed": f"{sys.executable} cannot load PyTorch: {describe_error(error)}"}), file=answers)
        return
    for line in sys.stdin:
        ((command, arguments),) = json.loads(line).items()
        print(json.dumps(getattr(host, command)(**arguments)), file=answers)
