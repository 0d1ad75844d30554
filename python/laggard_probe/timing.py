"""Times a load in slices, so that the spread of the slices shows how noisy the result is."""

from __future__ import annotations

import time
from typing import Callable

# The slices of the part that is judged.
SLICES = 8
# A long test has more of them, since its last may run past its end, and must not pass for a hang.
MAX_SLICE_S = 2.0
# The most by which one slice may have more calls than the one before. The first calls may be the quickest.
MAX_GROWTH = 16


def rates(call: Callable[[], object], wait: Callable[[float], float], seconds: float, judged: float) -> list[float]:
    """Calls for `seconds`, and gives the calls a second in each slice of the last share, `judged`, of that time.

    `wait` takes a slice's start, waits for its calls, and gives its length. Members of a group give the same length,
    and so make the same number of calls.
    """
    slice_s, settled_s = min(MAX_SLICE_S, seconds * judged / SLICES), seconds * (1 - judged)
    elapsed_s, count = 0.0, 1
    found: list[float] = []
    # The first call loads kernels and makes connections.
    call()
    wait(time.perf_counter())
    while elapsed_s < seconds:
        start_s = time.perf_counter()
        for _ in range(count):
            call()
        length_s = wait(start_s)
        if elapsed_s + length_s / 2 >= settled_s:
            found.append(count / length_s)
        elapsed_s += length_s
        count = max(1, min(MAX_GROWTH * count, round(count * slice_s / length_s)))
    return found
