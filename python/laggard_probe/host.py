"""A host's workers. This process never touches a device, so it cannot hang on one, and may fork."""

from __future__ import annotations

from typing import Any

from .bench import Bench
from .devices import Survey
from .groups import Store
from .worker import Worker, ask_all


class Host:
    def __init__(self) -> None:
        self.devices: list[Worker] = []
        self.store = Worker(Store)

    def describe(self, use_cpu: bool, timeout_s: float) -> Any:
        """What devices there are. None of them is opened."""
        surveyor = Worker(Survey)
        (answer,) = ask_all([(surveyor, "describe", {"use_cpu": use_cpu})], timeout_s)
        surveyor.kill()
        return answer

    def open(self, is_gpu: bool, count: int, timeout_s: float) -> Any:
        self.devices = [Worker(Bench, is_gpu, index, count) for index in range(count)]
        store, *devices = ask_all([(worker, "open", {}) for worker in [self.store, *self.devices]], timeout_s)
        return {"done": {"store": store, "devices": devices}}

    def measure(self, timeout_s: float, **order: Any) -> Any:
        return {"done": ask_all([(worker, "measure", order) for worker in self.devices], timeout_s)}
