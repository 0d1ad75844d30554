"""What the training thread notes. It takes no lock and does no I/O, so that it is quick and cannot block.

A call's time is the time for which training waits for it. That is all of a blocking call, and the
`wait()` of an asynchronous one. So time outside calls is the rank's own work.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from typing import Any, Callable, Optional, Tuple

from . import say
from .gpu_clock import GpuClock

# A minute of a thousand calls a second. Older ones are dropped, which their numbers show.
MAX_UNSENT_CALLS = 65_536
# Beyond this many, a stream's sizes vary by nature, and a new one is no news.
MAX_SIZES = 64


class Stream:
    """The calls of one kind in one group, or with one peer."""

    __slots__ = ("columns", "seq", "sizes")

    def __init__(self, columns: str) -> None:
        # The start of each call's line, as JSON.
        self.columns = columns
        self.seq = 0
        self.sizes: set[int | None] = set()


# Its stream, number, bytes and step, and the host's nanoseconds or the GPU's event at its start.
Call = Tuple[Stream, int, Optional[int], int, Any]


def _ignore(call: Call) -> None:
    pass


class Recorder:
    def __init__(self, torch: Any) -> None:
        self.torch = torch
        self.is_on = True
        self.reset()

    def reset(self) -> None:
        self.stamp: Callable[[], Any] = time.monotonic_ns
        self.gpu: GpuClock | None = None
        self.trainer = threading.main_thread().ident
        self.waiting: Call | None = None
        self.failed: Call | None = None
        self.finished: deque[tuple[Call, Any]] = deque(maxlen=MAX_UNSENT_CALLS)
        # Tells the agent of a call at once, in case it is the process's last.
        self.announce: Callable[[Call], None] = _ignore
        self.unseen_calls = 0
        self.step = 0
        self.is_saving = False
        # Nanoseconds in the loader, in garbage collection and in checkpoints: so far, and by the last step.
        self.phases_ns = [0, 0, 0]
        self.stepped = (0, 0, 0, 0)

    def is_training_thread(self) -> bool:
        """A thread that saves in the background keeps nobody waiting. Autograd's are not Python's own."""
        return threading.get_ident() == self.trainer or type(threading.current_thread()).__name__ == "_DummyThread"

    def can_time(self, tensor: Any) -> bool:
        """Chooses the clock for a tensor's device."""
        device = tensor.device
        if device.type == "cuda" and self.gpu is None:
            self.gpu = GpuClock(self.torch.cuda, device.index, self.miss_call)
            self.stamp = self.gpu.stamp
        elif self.gpu and device.type == "cuda" and device.index != self.gpu.index:
            self.turn_off("the process uses several GPUs")
        elif device.type not in ("cpu", "cuda", "meta"):
            self.turn_off(f"calls on {device.type} devices cannot be timed")
        return self.is_on and device.type != "meta"

    def begin(self, stream: Stream, size: int | None) -> Call:
        stream.seq = seq = stream.seq + 1
        call = self.waiting = (stream, seq, size, self.step, self.stamp())
        # A call that differs from the other ranks' can end the process at once.
        if size not in stream.sizes and len(stream.sizes) < MAX_SIZES:
            stream.sizes.add(size)
            self.announce(call)
        return call

    def end(self, call: Call) -> None:
        self.finished.append((call, self.stamp()))
        self.waiting = None

    def fail(self, call: Call) -> None:
        """The call raised, as at a time-out. It stays unfinished."""
        self.failed = call
        self.announce(call)

    def end_step(self) -> None:
        if self.step == 0:
            self.phases_ns[:] = (0, 0, 0)
        self.trainer = threading.get_ident()
        self.step += 1
        loader_ns, collection_ns, checkpoint_ns = self.phases_ns
        self.stepped = (self.step, loader_ns, collection_ns, checkpoint_ns)
        if self.gpu:
            self.gpu.note_compute_stream()

    def miss_call(self, why: str) -> None:
        """The agent leaves the rank's timings out for as long as this goes on."""
        if self.unseen_calls == 0:
            say(f"{why}, so this rank's timings are left out")
        self.unseen_calls += 1

    def turn_off(self, why: object) -> None:
        if self.is_on:
            self.is_on = False
            say(f"the hook has turned itself off: {why if isinstance(why, str) else repr(why)}")
