"""Counts the optimizer's steps, and times batches, garbage collection and checkpoints on the host."""

from __future__ import annotations

import contextlib
import gc
import sys
from functools import partial
from threading import get_ident
from time import monotonic_ns
from typing import Any

from .imports import after_import
from .patching import Function, tracing_test, wrap
from .recorder import Recorder

# Places in `Recorder.phases_ns`.
LOADER, COLLECTION, CHECKPOINT = range(3)
# An optimizer for each parameter of a large model.
MAX_OPTIMIZERS = 16_384
# The functions that write checkpoints, by the module that has them.
SAVERS = {
    "torch.serialization": ("save",),
    "torch.distributed.checkpoint.state_dict_saver": ("save", "async_save", "save_state_dict"),
    "safetensors.torch": ("save_file",),
}


class Phases:
    def __init__(self, torch: Any, recorder: Recorder) -> None:
        self.recorder = recorder
        self.is_tracing = tracing_test(torch)
        self.is_in_phase = False
        self.collecting_from_ns = 0
        # The optimizer whose step ends the job's, and those that have stepped since it did.
        self.leader: int | None = None
        self.followers: set[int] = set()

    def after_optimizer(self, optimizer: object, *_: object) -> None:
        """A job may have several optimizers, or change them. The one that comes round first leads."""
        if self.is_tracing():
            return
        try:
            if self.leader in (None, id(optimizer)) or id(optimizer) in self.followers:
                self.leader = id(optimizer)
                self.followers.clear()
                self.recorder.end_step()
            elif len(self.followers) < MAX_OPTIMIZERS:
                self.followers.add(id(optimizer))
        except Exception as error:
            self.recorder.turn_off(error)

    def on_collection(self, stage: str, _: object) -> None:
        if stage == "start":
            self.collecting_from_ns = monotonic_ns()
        elif self.collecting_from_ns:
            self.recorder.phases_ns[COLLECTION] += monotonic_ns() - self.collecting_from_ns

    def timing(self, phase: int, original: Function) -> Function:
        recorder = self.recorder

        def timed(*args: Any, **kwargs: Any) -> Any:
            if self.is_tracing() or self.is_in_phase or get_ident() != recorder.trainer:
                return original(*args, **kwargs)
            self.is_in_phase, recorder.is_saving = True, phase == CHECKPOINT
            from_ns = monotonic_ns()
            try:
                return original(*args, **kwargs)
            finally:
                recorder.phases_ns[phase] += monotonic_ns() - from_ns
                self.is_in_phase = recorder.is_saving = False

        return timed

    def wrap_savers(self, module: Any) -> None:
        with contextlib.suppress(Exception):
            package = sys.modules[module.__package__]
            for name in SAVERS[module.__name__]:
                is_exported = name in vars(package) and vars(package)[name] is getattr(module, name)
                wrap(module, name, partial(self.timing, CHECKPOINT))
                if is_exported:
                    setattr(package, name, getattr(module, name))

    def stepping(self, original: Function) -> Function:
        def step(optimizer: object, *args: Any, **kwargs: Any) -> Any:
            result = original(optimizer, *args, **kwargs)
            self.after_optimizer(optimizer)
            return result

        return step

    def making_optimizer(self, original: Function) -> Function:
        """Before 2.0, optimizers have no hooks."""
        wrapped: set[type] = set()

        def init(optimizer: object, *args: Any, **kwargs: Any) -> None:
            original(optimizer, *args, **kwargs)
            if wrapped.isdisjoint(type(optimizer).__mro__):
                wrapped.add(type(optimizer))
                wrap(type(optimizer), "step", self.stepping)

        return init


def attach(torch: Any, recorder: Recorder) -> None:
    phases = Phases(torch, recorder)
    optimizers = sys.modules["torch.optim.optimizer"]
    if hasattr(optimizers, "register_optimizer_step_post_hook"):
        optimizers.register_optimizer_step_post_hook(phases.after_optimizer)
    else:
        wrap(optimizers.Optimizer, "__init__", phases.making_optimizer)
    loaders = sys.modules["torch.utils.data.dataloader"]
    wrap(loaders.DataLoader, "__iter__", partial(phases.timing, LOADER))
    wrap(loaders._BaseDataLoaderIter, "__next__", partial(phases.timing, LOADER))
    for name in SAVERS:
        after_import(name, phases.wrap_savers)
    gc.callbacks.append(phases.on_collection)
