"""Times functional collectives, which DTensor and compiled graphs use, and which C++ issues.

Python reaches an operator through the `_op` of its entry in `torch.ops`. A kernel in the dispatcher
would see the same calls, at 25 µs or more for each issue and each wait.
"""

from __future__ import annotations

from functools import partial
from threading import get_ident
from typing import Any

from .collectives import MAX_UNAWAITED, size_of
from .groups import Groups
from .patching import Function, wrap
from .recorder import Issued, Recorder

OPERATORS = {
    "all_reduce": "all_reduce all_reduce_ all_reduce_coalesced all_reduce_coalesced_",
    "all_gather": "all_gather_into_tensor all_gather_into_tensor_out all_gather_into_tensor_coalesced",
    "reduce_scatter": "reduce_scatter_tensor reduce_scatter_tensor_out reduce_scatter_tensor_coalesced",
    "all_to_all": "all_to_all_single",
    "broadcast": "broadcast broadcast_",
}
UNTIMED = "isend irecv batch_p2p_ops"


class Functional:
    def __init__(self, torch: Any, recorder: Recorder, groups: Groups) -> None:
        self.recorder = recorder
        self.groups = groups
        # Any other type is being traced, or will make the call again with what it wraps.
        self.plain = (torch.Tensor, torch.nn.Parameter)
        self.python_backward = (type(None), torch.autograd.function.BackwardCFunction)
        self.resolve = torch._C._distributed_c10d._resolve_process_group
        # By the address of the output, since a reference would keep its memory.
        self.unawaited: dict[int, Issued] = {}

    def first_plain(self, tensors: Any) -> Any:
        tensor = tensors[0] if type(tensors) in (list, tuple) and tensors else tensors
        return tensor if type(tensor) in self.plain and self.recorder.is_on else None

    def look_up(self, op: str, args: Any, kwargs: Any) -> Issued | None:
        tensor = self.first_plain(args[0]) if args else None
        if tensor is None or not self.recorder.is_training_thread():
            return None
        group = kwargs.get("group_name", args[-1])
        stream = self.groups.stream(self.resolve(group) if isinstance(group, str) else group, op)
        if stream is None or (size := size_of(self.recorder, stream, tensor)) is None:
            return None
        return stream, size, None

    def issuing(self, op: str, original: Function) -> Function:
        recorder, unawaited, streams, plain = self.recorder, self.unawaited, self.groups.new_cache(), self.plain[0]

        def issue(*args: Any, **kwargs: Any) -> Any:
            output = original(*args, **kwargs)
            try:
                if len(unawaited) >= MAX_UNAWAITED:
                    unawaited.clear()
                # Most calls are like one before. A group is given by its name, or itself.
                is_plain = type(output) is plain and args and not kwargs and recorder.is_on
                group = is_plain and (args[-1] if type(args[-1]) is str else id(args[-1]))
                stream = streams.get(group)
                if stream and (size := args[0].nbytes) in stream.sizes and get_ident() == recorder.trainer:
                    unawaited[output.data_ptr()] = (stream, size, None)
                elif (tensor := self.first_plain(output)) is not None and (issued := self.look_up(op, args, kwargs)):
                    unawaited[tensor.data_ptr()] = issued
                    if group:
                        streams[group] = issued[0]
            except Exception as error:
                recorder.turn_off(error)
            return output

        return issue

    def issuing_with_gradient(self, op: str, original: Function) -> Function:
        forward = self.issuing(op, original)

        def issue(*args: Any, **kwargs: Any) -> Any:
            output = forward(*args, **kwargs)
            if not isinstance(getattr(output, "grad_fn", None), self.python_backward):
                self.recorder.miss_call(f"this PyTorch's backward pass of {op} waits where it cannot be timed")
            return output

        return issue

    def waiting(self, original: Function) -> Function:
        recorder, unawaited, plain = self.recorder, self.unawaited, self.plain[0]

        def wait(*args: Any, **kwargs: Any) -> Any:
            issued = None
            try:
                if unawaited and args:
                    tensor = args[0] if type(args[0]) is plain else self.first_plain(args[0])
                    if tensor is not None:
                        # The wait may be on a view of the output.
                        issued = unawaited.pop(tensor.data_ptr(), None)
                        issued = issued or unawaited.pop(tensor.untyped_storage().data_ptr(), None)
            except Exception as error:
                recorder.turn_off(error)
            return recorder.wait(issued, original, args, kwargs) if issued else original(*args, **kwargs)

        return wait

    def blocking(self, op: str, original: Function) -> Function:
        def block(*args: Any, **kwargs: Any) -> Any:
            issued = self.recorder.guarded(self.look_up, op, args, kwargs)
            return self.recorder.wait(issued, original, args, kwargs) if issued else original(*args, **kwargs)

        return block

    def untimed(self, name: str, original: Function) -> Function:
        def issue(*args: Any, **kwargs: Any) -> Any:
            self.recorder.miss_call(f"{name} waits where it cannot be timed")
            return original(*args, **kwargs)

        return issue


def attach(torch: Any, recorder: Recorder, groups: Groups) -> None:
    # Before 2.2 they go through the process group's methods.
    if not hasattr(getattr(torch._C, "_distributed_c10d", None), "_resolve_process_group"):
        return
    calls = Functional(torch, recorder, groups)

    def wrap_operator(space: str, name: str, make: Any) -> None:
        packet = getattr(getattr(torch.ops, space), name, None)
        if packet is not None:
            wrap(packet.default, "_op", make)
            wrap(packet, "_op", make)

    for op, names in OPERATORS.items():
        for name in names.split():
            wrap_operator("_c10d_functional", name, partial(calls.issuing, op))
            wrap_operator("_c10d_functional_autograd", name, partial(calls.issuing_with_gradient, op))
    for name in ("wait_tensor", "wait_tensors"):
        wrap_operator("_c10d_functional", name, calls.waiting)
    wrap_operator("_dtensor", "shard_dim_alltoall", partial(calls.blocking, "all_to_all"))
    for name in UNTIMED.split():
        wrap_operator("_c10d_functional", name, partial(calls.untimed, f"the functional {name}"))
