"""Times the calls that Python makes on a process group, whatever its backend."""

from __future__ import annotations

from functools import partial
from threading import get_ident
from typing import Any, Sized

from .groups import Groups
from .patching import Function, spare_subclasses, tracing_test, wrap
from .recorder import Issued, Recorder, Stream

# The methods of each kind of call, in any version.
METHODS = {
    "all_reduce": "allreduce allreduce_coalesced",
    "all_gather": "allgather allgather_coalesced _allgather_base allgather_into_tensor_coalesced"
    " all_gather_single all_gather_single_coalesced",
    "reduce_scatter": "reduce_scatter _reduce_scatter_base reduce_scatter_tensor_coalesced"
    " reduce_scatter_single reduce_scatter_single_coalesced",
    "all_to_all": "alltoall alltoall_base all_to_all_single",
    "broadcast": "broadcast",
    "reduce": "reduce",
    "gather": "gather gather_single gather_into_tensor",
    "scatter": "scatter",
    "barrier": "barrier",
    "send": "send",
    "recv": "recv recv_anysource",
}
# Calls that nobody waits for are forgotten at this many.
MAX_UNAWAITED = 4096
# The most sizes that a stream remembers.
MAX_SIZES = 64


def size_of(recorder: Recorder, stream: Stream, tensors: Any) -> int | None:
    """The bytes of the first of some tensors. None if the call is not to be timed."""
    while type(tensors) is list and tensors:
        tensors = tensors[0]
    if not isinstance(tensors, recorder.torch.Tensor):
        return 0
    size: int = tensors.numel() * tensors.element_size()
    if size not in stream.sizes:
        if not recorder.can_time(tensors):
            return None
        if len(stream.sizes) < MAX_SIZES:
            stream.sizes.add(size)
    return size


class Collectives:
    def __init__(self, torch: Any, recorder: Recorder, groups: Groups, reducers: Sized) -> None:
        self.recorder = recorder
        self.groups = groups
        self.reducers = reducers
        self.is_tracing = tracing_test(torch)
        # By the id of their `Work`, since a reference would keep its tensors alive.
        self.unawaited: dict[int, Issued] = {}
        # The calls that will share one `Work`.
        self.batch: list[Issued] | None = None
        self.batches: dict[int, list[Issued]] = {}

    def look_up(self, group: Any, op: str, peer: int | None, tensors: Any) -> Issued | None:
        stream = self.groups.stream(group, op, peer) if self.recorder.is_training_thread() else None
        if stream is None or (size := size_of(self.recorder, stream, [*tensors])) is None:
            return None
        return stream, size, None

    def issuing(self, op: str, name: str, original: Function) -> Function:
        recorder, unawaited, is_tracing = self.recorder, self.unawaited, self.is_tracing
        has_peer, streams = name in ("send", "recv"), self.groups.new_cache()
        # Only the root of a gather has outputs.
        tensors_at = int(op == "gather")

        def issue(group: Any, *args: Any, **kwargs: Any) -> Any:
            if is_tracing() or not recorder.is_on:
                return original(group, *args, **kwargs)
            # Most calls are like one before. Each lookup here shows in the hook's cost.
            try:
                stream, tensor = streams[(id(group), args[1]) if has_peer else id(group)], args[tensors_at]
                size = (tensor[0] if type(tensor) is list else tensor).nbytes
                issued = (stream, size, None) if size in stream.sizes and get_ident() == recorder.trainer else None
            except Exception:
                issued = None
            issued = issued or recorder.guarded(look_up, group, args)
            if issued is None:
                return original(group, *args, **kwargs)
            if recorder.gpu or self.batch is not None:
                return self.issue_on_stream(issued, original, (group, *args), kwargs)
            work = original(group, *args, **kwargs)
            if len(unawaited) >= MAX_UNAWAITED:
                unawaited.clear()
            unawaited[id(work)] = issued
            return work

        def look_up(group: Any, args: Any) -> Any:
            peer = args[1] if has_peer and args[1:] else None
            issued = self.look_up(group, op, peer, args[tensors_at:])
            if issued:
                streams[(id(group), peer) if has_peer else id(group)] = issued[0]
            return issued

        return issue

    def issue_on_stream(self, issued: Issued, original: Function, args: Any, kwargs: Any) -> Any:
        """NCCL may join calls in a batch. It runs a blocking one on the current stream, with no `Work`."""
        recorder, (stream, size, call) = self.recorder, issued
        if self.batch is not None:
            if len(self.batch) < MAX_UNAWAITED:
                self.batch.append(issued)
            return original(*args, **kwargs)
        if not getattr(kwargs.get("opts", args[-1]), "asyncOp", True):
            call = recorder.guarded(recorder.begin, stream, size)
        work = original(*args, **kwargs)
        if work is not None:
            if len(self.unawaited) >= MAX_UNAWAITED:
                self.unawaited.clear()
            self.unawaited[id(work)] = (stream, size, call)
        elif call is not None:
            recorder.guarded(recorder.end, call)
        return work

    def waiting(self, original: Function) -> Function:
        recorder, unawaited, batches, is_tracing = self.recorder, self.unawaited, self.batches, self.is_tracing

        def wait(*args: Any, **kwargs: Any) -> Any:
            issued = None if is_tracing() or not args else unawaited.pop(id(args[0]), None)
            if issued is None:
                return original(*args, **kwargs)
            if batches:
                for other in batches.pop(id(args[0]), ()):
                    recorder.wait(other, bool, (), {})
            return recorder.wait(issued, original, args, kwargs)

        return wait

    def starting_batch(self, original: Function) -> Function:
        def start(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            if not self.is_tracing():
                self.batch = []
            return result

        return start

    def ending_batch(self, original: Function) -> Function:
        def end(*args: Any, **kwargs: Any) -> Any:
            if self.is_tracing():
                return original(*args, **kwargs)
            batch, self.batch = self.batch, None
            work = original(*args, **kwargs)
            if batch and work is not None:
                if len(self.batches) >= MAX_UNAWAITED:
                    self.batches.clear()
                # The wait for all of them goes to the last.
                self.unawaited[id(work)], self.batches[id(work)] = batch[-1], batch[:-1]
            return work

        return end

    def giving_future(self, original: Function) -> Function:
        def get_future(work: Any) -> Any:
            # The futures of DDP's communication hooks are waited for where `ddp` looks.
            if not self.is_tracing() and id(work) in self.unawaited and not self.reducers:
                self.recorder.miss_call("the job waits for collectives through futures, which cannot be timed")
            return original(work)

        return get_future

    def blocking(self, op: str, original: Function) -> Function:
        """For a function that takes a group, and issues and waits in C++."""
        recorder = self.recorder

        def block(*args: Any, **kwargs: Any) -> Any:
            if self.is_tracing():
                return original(*args, **kwargs)
            issued = args and recorder.guarded(self.look_up, args[0], op, None, args[1:])
            return recorder.wait(issued, original, args, kwargs) if issued else original(*args, **kwargs)

        return block


def attach(torch: Any, recorder: Recorder, groups: Groups, reducers: Sized) -> None:
    dist = torch.distributed
    group, work = dist.ProcessGroup, getattr(dist, "Work", None) or dist._Work
    calls = Collectives(torch, recorder, groups, reducers)
    spare_subclasses(group)
    spare_subclasses(work)
    wrap(work, "wait", calls.waiting)
    wrap(work, "get_future", calls.giving_future)
    wrap(group, "_start_coalescing", calls.starting_batch)
    wrap(group, "_end_coalescing", calls.ending_batch)
    for op, names in METHODS.items():
        for name in names.split():
            wrap(group, name, partial(calls.issuing, op, name))
    wrap(group, "monitored_barrier", partial(calls.blocking, "barrier"))
    # DDP sends its buffers with the first, and compares the ranks' models with the second.
    wrap(dist, "_broadcast_coalesced", partial(calls.blocking, "broadcast"))
    wrap(dist, "_verify_params_across_processes", partial(calls.blocking, "all_gather"))
