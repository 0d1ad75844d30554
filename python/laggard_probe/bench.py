"""The loads on one device. Each device has a process, and all of a host's are loaded at once."""

from __future__ import annotations

import os
import time
from typing import Any, Callable, NamedTuple

import torch
import torch.distributed as dist

from . import devices, groups, timing

MIB = 1 << 20


class Sizes(NamedTuple):
    matrix: int
    buffer_bytes: int
    message_bytes: int


# Large enough to fill an H100 and to miss its caches, and under 2 GiB in all.
GPU = Sizes(matrix=8192, buffer_bytes=256 * MIB, message_bytes=64 * MIB)
CPU = Sizes(matrix=192, buffer_bytes=2 * MIB, message_bytes=MIB // 4)
# One product in this many is compared with the first. Comparing each would take a tenth of the time.
PRODUCTS = 8
# Sums of this many of -1, 0 and 1 are exact in every floating-point type, in any order.
EXACT_TERMS = 256
# The share of a test's time that is judged, at its end. Heat takes most of the matrix products' time to show.
JUDGED, JUDGED_HOT = 0.85, 0.35


class Bench:
    def __init__(self, is_gpu: bool, index: int, count: int) -> None:
        self.is_gpu, self.index, self.count = is_gpu, index, count
        self.sizes = GPU if is_gpu else CPU
        self.device = torch.device("cuda", index) if is_gpu else torch.device("cpu")
        self.dtype = torch.float16 if is_gpu else torch.float32
        self.port = devices.interfaces()[index] if devices.interfaces() and not is_gpu else None
        if is_gpu:
            # Or two hosts of one NVLink domain would not use their ports.
            os.environ.setdefault("NCCL_MNNVL_ENABLE", "0")
            folder = devices.pci_folder(index)
            if folder:
                devices.stay_near(folder)
                self.port = devices.nearest_port(folder)
            torch.cuda.set_device(index)
        torch.set_num_threads(max(1, torch.get_num_threads() // count))

    def open(self) -> str | None:
        """Makes the device's context, and gives its network port if that is known."""
        torch.zeros(1, device=self.device).item()
        return self.port

    def measure(self, test: str, seconds: float, group: dict[str, Any]) -> dict[str, Any]:
        """The rate in each slice, in operations or bytes a second, and how many results were wrong."""
        if test in ("collective", "link"):
            return self.all_reduce(seconds, **group)
        return self.matmul(seconds) if test == "matmul" else self.copy(seconds, test)

    def wait(self, start_s: float) -> float:
        if self.is_gpu:
            torch.cuda.synchronize()
        return time.perf_counter() - start_s

    def rates(self, call: Callable[[], object], work: float, seconds: float, judged: float = JUDGED) -> list[float]:
        return [work * rate for rate in timing.rates(call, self.wait, seconds, judged)]

    def matmul(self, seconds: float) -> dict[str, Any]:
        side = self.sizes.matrix
        # Random values draw more power than constant ones.
        torch.manual_seed(0)
        left, right = (torch.randn(side, side, device=self.device, dtype=self.dtype) for _ in range(2))
        first = torch.mm(left, right)
        product, wrong = torch.empty_like(first), torch.zeros((), device=self.device)

        def multiply() -> None:
            for _ in range(PRODUCTS):
                torch.mm(left, right, out=product)
            wrong.add_(torch.ne(product, first).any())

        rates = self.rates(multiply, PRODUCTS * 2 * side**3, seconds, JUDGED_HOT)
        return {"rates": rates, "wrong": int(wrong.item()) + self.misses_known_product()}

    def misses_known_product(self) -> bool:
        """Finds a device that is always wrong in the same way."""
        left = torch.randint(-1, 2, (self.sizes.matrix // 4, EXACT_TERMS)).float()
        here = left.to(self.device, self.dtype)
        return not torch.equal(torch.mm(here, here.t()).float().cpu(), torch.mm(left, left.t()))

    def copy(self, seconds: float, test: str) -> dict[str, Any]:
        size = self.sizes.buffer_bytes
        here = torch.randint(1 << 62, (size // 8,), device=self.device)
        if test == "memory":
            # Each byte is read and written.
            source, target, work = here, torch.zeros_like(here), 2 * size
        else:
            host = torch.zeros(here.shape, dtype=here.dtype, pin_memory=self.is_gpu)
            source, target = (host.copy_(here), here.zero_()) if test == "to_device" else (here, host)
            work = size
        rates = self.rates(lambda: target.copy_(source, non_blocking=True), work, seconds)
        return {"rates": rates, "wrong": int(not torch.equal(source.to(self.device), target.to(self.device)))}

    def all_reduce(
        self, seconds: float, name: str, store: tuple[str, int], own_address: str, rank_in_pair: int | None
    ) -> dict[str, Any]:
        """With the host's other devices or, in a pair, with the other host's device of the same number."""
        interface: str | None
        if rank_in_pair is None:
            rank, size, interface = self.index, self.count, "lo"
        else:
            name, rank, size, interface = f"{name}/{self.index}", rank_in_pair, 2, self.port
        backend = "nccl" if self.is_gpu else "gloo"
        message = torch.zeros(self.sizes.message_bytes // 4, device=self.device)

        def agree(start_s: float) -> float:
            length_s = torch.tensor([self.wait(start_s)], device=self.device)
            dist.all_reduce(length_s, op=dist.ReduceOp.MAX)
            return float(length_s.item())

        with groups.joined(backend, store, name, rank, size, interface or groups.interface_of(own_address)):
            rates = timing.rates(lambda: dist.all_reduce(message), agree, seconds, JUDGED)
        # Bus bandwidth, as nccl-tests gives it.
        work = self.sizes.message_bytes * 2 * (size - 1) / size
        return {"rates": [work * rate for rate in rates], "wrong": 0}
