"""What the training thread notes. It takes no lock and waits for nothing.

A call's time is the time for which training waits for it. That is all of a blocking call, and the
`wait()` of an asynchronous one. So time outside calls is the rank's own work.
"""

from __future__ import annotations

import struct
import threading
from collections import deque
from time import time_ns
from typing import Any, Callable, Optional, Tuple, Union

from . import say
from .gpu_clock import GpuClock

# A minute of a thousand calls a second. Older ones are dropped, which their numbers show.
MAX_UNSENT_CALLS = 65_536
# The latest call's number, bytes and `Stream.encoded`, as `laggard run` reads them.
LAST_CALL = struct.Struct("<QQ240s")
_note_last_call = LAST_CALL.pack_into


class Stream:
    """The calls of one kind in one group, or with one peer."""

    __slots__ = ("columns", "encoded", "seq", "sizes")

    def __init__(self, who: str, columns: str) -> None:
        # The start of each call's line, as JSON, and its end alone.
        self.columns = who + columns
        self.encoded = columns.encode()
        self.seq = 0
        # A call of a known size is taken to be on a known device.
        self.sizes: set[int] = set()


# Its columns, number, bytes and step, and the host's nanoseconds or the GPU's event at its start.
Call = Tuple[str, int, int, Union[int, str], Any]
# A call that has been issued: its stream and bytes, and itself if it has begun.
Issued = Tuple[Stream, int, Optional[Call]]


class Recorder:
    def __init__(self, torch: Any) -> None:
        self.torch = torch
        self.is_on = True
        self.reset()

    def reset(self) -> None:
        self.stamp: Callable[[], Any] = time_ns
        self.gpu: GpuClock | None = None
        self.trainer = threading.main_thread().ident
        self.waiting: Call | None = None
        self.failed: Call | None = None
        # Each `Call`, then the host's nanoseconds that it took or the GPU's event at its end.
        self.finished: deque[tuple[Any, ...]] = deque(maxlen=MAX_UNSENT_CALLS)
        self.on_failure: Callable[[], object] = bool
        self.last_call: Any = bytearray(LAST_CALL.size)
        self.unseen_calls = 0
        # As JSON. A job that has no optimizer has its steps found from its calls.
        self.step: int | str = "null"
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

    def begin(self, stream: Stream, size: int) -> Call:
        stream.seq = seq = stream.seq + 1
        _note_last_call(self.last_call, 0, seq, size, stream.encoded)
        call = self.waiting = (stream.columns, seq, size, self.step, self.stamp())
        return call

    def end(self, call: Call) -> None:
        start = call[4]
        self.finished.append(call + (time_ns() - start if type(start) is int else self.stamp(),))
        self.waiting = None

    def wait(self, issued: Issued, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Waits in `function` as the job would have, and records that as the call."""
        stream, size, call = issued
        if call is None:
            # Only the GPU's clock can fail.
            call = self.guarded(self.begin, stream, size) if self.gpu else self.begin(stream, size)
        try:
            result = function(*args, **kwargs)
        except Exception:
            # As at a time-out. The call stays unfinished.
            self.failed = call
            self.on_failure()
            raise
        if call is None:
            return result
        if type(call[4]) is int:
            self.end(call)
        else:
            self.guarded(self.end, call)
        return result

    def guarded(self, function: Callable[..., Any], *args: object) -> Any:
        """Gives None if the hook is off, or if `function` raises, which turns it off."""
        try:
            return function(*args) if self.is_on else None
        except Exception as error:
            self.turn_off(error)
            return None

    def end_step(self) -> None:
        steps = self.stepped[0]
        if steps == 0:
            self.phases_ns[:] = (0, 0, 0)
        self.trainer = threading.get_ident()
        loader_ns, collection_ns, checkpoint_ns = self.phases_ns
        self.step, self.stepped = steps + 1, (steps + 1, loader_ns, collection_ns, checkpoint_ns)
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
