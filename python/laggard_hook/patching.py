"""Puts wrappers in PyTorch, and keeps them out of `torch.compile`'s way."""

from __future__ import annotations

import contextlib
import functools
import sys
from types import CodeType, FunctionType
from typing import Any, Callable, Iterator

Function = Callable[..., Any]

_wrappers: list[CodeType] = []
_skip_code: Callable[[CodeType], None] | None = None


def wrap(owner: object, name: str, make: Callable[[Function], Function]) -> None:
    """Replaces a function of `owner`, if it has one of that name, with what `make` gives for it."""
    original = getattr(owner, name, None)
    if original is None:
        return
    wrapper = make(original)
    # pybind11 takes a Python function for an override, unless a frame of that name is calling.
    wrapper.__code__ = wrapper.__code__.replace(co_name=name)
    _wrappers.append(wrapper.__code__)
    if _skip_code:
        _skip_code(wrapper.__code__)
    setattr(owner, name, functools.update_wrapper(wrapper, original))


def spare_subclasses(base: Any) -> None:
    """Gives classes that are derived in Python the methods that `base` has now.

    C++ looks for overrides of a method under each of its names, and would go round among wrappers.
    """
    originals = dict(vars(base))

    def restore(derived: type, /, **_: object) -> None:
        for name, original in originals.items():
            if hasattr(vars(base).get(name), "__wrapped__") and getattr(derived, name) is vars(base)[name]:
                setattr(derived, name, original)

    base.__init_subclass__ = classmethod(restore)


def tracing_test(torch: Any) -> Callable[[], bool]:
    """What tells a wrapper that Dynamo is tracing it, and so that it must only pass the call on."""
    test = getattr(getattr(torch, "compiler", None), "is_dynamo_compiling", None)
    return test or getattr(torch._utils, "is_compiling", None) or bool


def hide_from_dynamo(dynamo: Any) -> None:
    """Between graph breaks Dynamo compiles each frame that runs, unless its code is marked."""
    global _skip_code
    with contextlib.suppress(Exception):
        skip = getattr(dynamo.eval_frame, "skip_code", None) or sys.modules["torch"]._C._dynamo.eval_frame.skip_code
        modules = [module for name, module in list(sys.modules.items()) if name.startswith(f"{__package__}.")]
        for code in [*_wrappers, *(code for module in modules for code in _codes(vars(module)))]:
            skip(code)
        _skip_code = skip


def _codes(members: Any) -> Iterator[CodeType]:
    for member in list(members.values()):
        if isinstance(member, (type, FunctionType)) and member.__module__.startswith(f"{__package__}."):
            yield from _codes(vars(member)) if isinstance(member, type) else _nested(member.__code__)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)
