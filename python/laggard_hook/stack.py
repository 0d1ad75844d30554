"""Where the training thread is, while no call finishes."""

from __future__ import annotations

import os
import sys
import time

# The agent's limit.
MAX_STACK_BYTES = 2048
MAX_PATH_CHARACTERS = 100
# A thread that has been at one instruction for this long is stuck, or asleep.
STILL_S = 10.0


class StackWatch:
    def __init__(self) -> None:
        self.place: object = None
        self.moved_s = 0.0

    def look(self, thread: int | None) -> tuple[str, bool]:
        """The thread's frames, innermost first, and whether it has moved lately."""
        frame = sys._current_frames().get(thread or 0)
        lines, place = [], []
        while frame is not None:
            code = frame.f_code
            place.append((id(code), frame.f_lasti))
            if os.path.dirname(code.co_filename) != os.path.dirname(__file__):
                path = code.co_filename.rpartition("-packages/")[2][-MAX_PATH_CHARACTERS:]
                lines.append(f"{path}:{frame.f_lineno} in {code.co_name}")
            frame = frame.f_back
        if place != self.place:
            self.place, self.moved_s = place, time.monotonic()
        text = "\n".join(lines).encode(errors="replace")
        if len(text) > MAX_STACK_BYTES:
            text = text[:MAX_STACK_BYTES].rpartition(b"\n")[0]
        return text.decode(), time.monotonic() - self.moved_s < STILL_S
