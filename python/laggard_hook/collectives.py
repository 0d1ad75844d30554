"""Times the calls that Python makes on a process group, whatever its backend."""

from __future__ import annotations

from functools import partial
from threading import get_ident
from typing import Any, Optional, Sized, Tuple

from .groups import Groups
from .patching import Function, spare_subclasses, tracing_test, wrap
from .recorder import Call, Recorder, Stream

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

# A call that has been issued: its stream and bytes, and itself once training waits for it.
Issued = Tuple[Stream, Optional[int], Optional[Call]]


def size_of(recorder: Recorder, stream: Stream, tensors: Any) -> int | None:
    """The bytes of the first of some tensors. -1 if the call is not to be timed."""
    while type(tensors) is list and tensors:
        tensors = tensors[0]
    if not isinstance(tensors, recorder.torch.Tensor):
        return None
    size: int = tensors.numel() * tensors.element_size()
    return size if size in stream.sizes or recorder.can_time(tensors) else -1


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

    def issuing(self, op: str, name: str, original: Function) -> Function:
        recorder, find, unawaited, is_tracing = self.recorder, self.groups.stream, self.unawaited, self.is_tracing
        has_peer = name in ("send", "recv")
        # Only the root of a gather has outputs.
        tensors_at = slice(1, 2) if op == "gather" else slice(0, 1)

        def issue(group: Any, *args: Any, **kwargs: Any) -> Any:
            if is_tracing() or not recorder.is_on:
                return original(group, *args, **kwargs)
            stream = size = call = None
            try:
                if get_ident() == recorder.trainer or recorder.is_training_thread():
                    stream = find(group, op, args[1] if has_peer and args[1:] else None)
                if stream is not None:
                    size = size_of(recorder, stream, [*args[tensors_at]])
                    options = kwargs.get("opts") if kwargs or not args else args[-1]
                    if size == -1:
                        stream = None
                    elif not getattr(options, "asyncOp", True) and self.batch is None:
                        call = recorder.begin(stream, size)
            except Exception as error:
                recorder.turn_off(error)
            work = original(group, *args, **kwargs)
            if stream is None:
                return work
            if self.batch is not None:
                if len(self.batch) < MAX_UNAWAITED:
                    self.batch.append((stream, size, None))
            elif work is not None:
                if len(unawaited) >= MAX_UNAWAITED:
                    unawaited.clear()
                unawaited[id(work)] = (stream, size, call)
            elif call is not None:
                # NCCL runs a blocking call on the current stream, and gives nothing to wait for.
                try:
                    recorder.end(call)
                except Exception as error:
                    recorder.turn_off(error)
            return work

        return issue

    def waiting(self, original: Function) -> Function:
        recorder, unawaited, is_tracing = self.recorder, self.unawaited, self.is_tracing

        def wait(work: Any, *args: Any, **kwargs: Any) -> Any:
            issued = None if is_tracing() else unawaited.pop(id(work), None)
            if issued is None:
                return original(work, *args, **kwargs)
            stream, size, call = issued
            try:
                for other, other_size, _ in self.batches.pop(id(work), ()) if self.batches else ():
                    recorder.end(recorder.begin(other, other_size))
                call = call or recorder.begin(stream, size)
            except Exception as error:
                recorder.turn_off(error)
            return finish(recorder, call, original, (work, *args), kwargs)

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
            call = None
            try:
                is_timed = args and recorder.is_on and recorder.is_training_thread()
                stream = self.groups.stream(args[0], op) if is_timed else None
                if stream is not None and (size := size_of(recorder, stream, [*args[1:2]])) != -1:
                    call = recorder.begin(stream, size)
            except Exception as error:
                recorder.turn_off(error)
            return finish(recorder, call, original, args, kwargs)

        return block


def finish(recorder: Recorder, call: Call | None, wait: Function, args: Any, kwargs: Any) -> Any:
    """Waits as the job would have, and ends `call`."""
    try:
        result = wait(*args, **kwargs)
    except Exception:
        if call is not None:
            recorder.fail(call)
        raise
    if call is not None:
        try:
            recorder.end(call)
        except Exception as error:
            recorder.turn_off(error)
    return result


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
