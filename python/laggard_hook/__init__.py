"""Times a PyTorch job's collectives for Laggard, with no change to the job. See docs/pytorch.md.

Every Python process of the job imports this file and `imports`, so both stay light. The rest is
loaded by processes that import PyTorch.
"""

from __future__ import annotations

import os

from .imports import after_import

_is_enabled = False


def enable() -> None:
    """Turns the hook on in this process, as `LAGGARD_HOOK=1` does. Call it before making a model."""
    global _is_enabled
    if not _is_enabled:
        _is_enabled = True
        after_import("torch", _attach)


def say(text: str) -> None:
    """Writes a line to standard error, if that is open."""
    try:
        os.write(2, f"laggard: {text}\n".encode(errors="replace"))
    except OSError:
        pass


def _attach(torch: object) -> None:
    try:
        from .attach import attach

        attach(torch)
    except Exception as error:
        say(f"this PyTorch cannot be timed, so the hook does nothing: {error!r}")
