"""Times the wait for DDP's gradients, whose buckets C++ reduces with no word to Python.

When the last bucket is ready, the reducer asks autograd to call it back after the backward pass,
and there it waits for all of them. Callbacks run in order. So one that was queued earlier in the
pass runs just before that wait, and one which that callback queues runs just after. The buckets
count as one `all_reduce`, and a communication hook stays as it is.
"""

from __future__ import annotations

import weakref
from typing import Any, Sized

from .groups import Groups
from .patching import Function, tracing_test, wrap
from .recorder import Call, Recorder

# One would do, but a parameter may go unused, or be in a checkpoint with a backward pass of its own.
WATCHED_PARAMETERS = 4


class Reducer:
    def __init__(self, torch: Any, recorder: Recorder, groups: Groups, model: Any) -> None:
        self.recorder = recorder
        self.groups = groups
        self.model = weakref.ref(model)
        self.is_tracing = tracing_test(torch)
        self.queue = torch.autograd.Variable._execution_engine.queue_callback
        self.call: Call | None = None
        parameters = [it for it in model.module.parameters() if it.requires_grad]
        self.size = sum(it.numel() * it.element_size() for it in parameters)
        if parameters and recorder.can_time(parameters[0]):
            last = len(parameters) - 1
            for index in {last * part // (WATCHED_PARAMETERS - 1) for part in range(WATCHED_PARAMETERS)}:
                handle = parameters[index].register_hook(self.gradient_hook())
                weakref.finalize(model, handle.remove)

    def gradient_hook(self) -> Function:
        def on_gradient(_: object) -> None:
            if self.is_tracing():
                return
            try:
                model = self.model()
                # `no_sync` may cover the forward pass or the backward pass alone.
                if model is not None and (model.require_backward_grad_sync or model.require_forward_param_sync):
                    self.call = None
                    self.queue(self.before_wait)
            except Exception as error:
                self.recorder.turn_off(error)

        # Or saving the parameter would warn that its hook is left out.
        on_gradient.__torch_unserializable__ = True  # type: ignore[attr-defined]
        return on_gradient

    def before_wait(self) -> None:
        try:
            model = self.model()
            if self.call is None and model is not None and self.recorder.is_on:
                stream = self.groups.stream(model.process_group, "all_reduce")
                if stream is not None:
                    self.call = self.recorder.begin(stream, self.size)
                    self.queue(self.after_wait)
        except Exception as error:
            self.recorder.turn_off(error)

    def after_wait(self) -> None:
        try:
            call, self.call = self.call, None
            if call is not None:
                self.recorder.end(call)
        except Exception as error:
            self.recorder.turn_off(error)


def attach(torch: Any, recorder: Recorder, groups: Groups) -> Sized:
    """Gives the reducers that are being watched."""
    reducers: weakref.WeakSet[Reducer] = weakref.WeakSet()

    def watching(original: Function) -> Function:
        def init(model: Any, *args: Any, **kwargs: Any) -> None:
            original(model, *args, **kwargs)
            try:
                # Compiled autograd has a reducer in Python, which makes functional collectives.
                if recorder.is_on and not getattr(model, "_use_python_reducer", False):
                    reducers.add(Reducer(torch, recorder, groups, model))
            except Exception as error:
                recorder.turn_off(error)

        return init

    for name in ("__init__", "__setstate__"):
        wrap(torch.nn.parallel.DistributedDataParallel, name, watching)
    return reducers
