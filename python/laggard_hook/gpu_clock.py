"""Device times from CUDA or HIP events. Nothing here synchronises, or holds a tensor."""

from __future__ import annotations

import threading
import time
from collections import deque
from typing import Any, Callable

from .patching import Function, wrap

MAX_SPARE_EVENTS = 4096


class GpuClock:
    def __init__(self, cuda: Any, index: int, miss_call: Callable[[str], None]) -> None:
        self.cuda = cuda
        self.index = index
        self.miss_call = miss_call
        self.is_capturing = getattr(cuda, "is_current_stream_capturing", bool)
        self.spare: deque[Any] = deque(maxlen=MAX_SPARE_EVENTS)
        # With calls on a stream of their own, as in FSDP, their time may hide compute.
        self.overlaps = False
        self.stream = cuda.current_stream(index)
        # The latest event that was read, and its time on the host's clock.
        self.known: tuple[Any, int] | None = None
        self.first_stamp_ns = time.time_ns()
        # Asking after any event, from any thread, spoils the capture of a graph.
        self.captures = 0
        self.reading = threading.Lock()
        wrap(getattr(cuda, "CUDAGraph", None), "capture_begin", self._begin_capture)
        wrap(getattr(cuda, "CUDAGraph", None), "capture_end", self._end_capture)

    def stamp(self) -> Any:
        """An event that fires when the current stream comes to this point, or None in a graph."""
        if self.is_capturing():
            self.miss_call("a CUDA graph holds collectives, which run unseen")
            return None
        event = self.spare.pop() if self.spare else self.cuda.Event(enable_timing=True)
        stream = self.cuda.current_stream(self.index)
        self.overlaps |= stream != self.stream
        event.record(stream)
        return event

    def note_compute_stream(self) -> None:
        self.stream = self.cuda.current_stream(self.index)

    def has_fired(self, event: Any) -> bool:
        """For the reporting thread, as is `read`."""
        with self.reading:
            if self.captures:
                return False
            # Or the query would make a context on GPU 0.
            self.cuda.set_device(self.index)
            return bool(event.query())

    def read(self, event: Any) -> int | None:
        """When an event fired, on the host's clock, or None if that is not known yet."""
        with self.reading:
            if self.captures or not event.query():
                return None
            # Intervals come in single precision, so each is taken from the event before.
            earlier, time_ns = self.known or (event, self.first_stamp_ns)
            time_ns += round(1e6 * float(earlier.elapsed_time(event)))
        self.known = (event, time_ns)
        if earlier is not event:
            self.spare.append(earlier)
        return time_ns

    def _begin_capture(self, original: Function) -> Function:
        def capture_begin(*args: Any, **kwargs: Any) -> Any:
            with self.reading:
                self.captures += 1
            try:
                return original(*args, **kwargs)
            except BaseException:
                self.captures -= 1
                raise

        return capture_begin

    def _end_capture(self, original: Function) -> Function:
        def capture_end(*args: Any, **kwargs: Any) -> Any:
            try:
                return original(*args, **kwargs)
            finally:
                self.captures = max(0, self.captures - 1)

        return capture_end
