"""Puts each part of the hook in place, once PyTorch is imported."""

from __future__ import annotations

import os
from typing import Any

from . import collectives, ddp, functional, patching, phases
from .groups import Groups
from .imports import after_import
from .recorder import Recorder
from .reporter import Reporter


def attach(torch: Any) -> None:
    if not torch.distributed.is_available():
        return
    recorder = Recorder(torch)
    groups = Groups(torch, recorder, Reporter)
    try:
        reducers = ddp.attach(torch, recorder, groups)
        collectives.attach(torch, recorder, groups, reducers)
        functional.attach(torch, recorder, groups)
        phases.attach(torch, recorder)
    except Exception:
        # With some calls unseen, waiting would pass for compute.
        recorder.is_on = False
        raise
    after_import("torch._dynamo", patching.hide_from_dynamo)
    # A forked process, such as a loader's worker, has no reporting thread and no use for CUDA events.
    os.register_at_fork(after_in_child=recorder.reset)
    os.register_at_fork(after_in_child=groups.reset)
