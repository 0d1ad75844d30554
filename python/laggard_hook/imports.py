"""Acts once a module has been imported, without importing it."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from typing import Any, Callable


class _Finder:
    """Finds what the other finders do, and has its loader act when the module has run."""

    def __init__(self, name: str, action: Callable[[Any], None]) -> None:
        self.name = name
        self.action = action
        self.is_idle = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self.name or self.is_idle:
            return None
        from importlib.util import find_spec

        self.is_idle = True
        try:
            spec = find_spec(name)
        finally:
            self.is_idle = False
        # Other kinds of loader serve many modules, and are left alone.
        if spec is not None and getattr(spec.loader, "name", None) == name:
            self._follow(spec.loader)
        return spec

    def _follow(self, loader: Any) -> None:
        execute = loader.exec_module

        def exec_module(module: object) -> None:
            del loader.exec_module
            execute(module)
            self.is_idle = True
            self.action(module)

        loader.exec_module = exec_module


def after_import(name: str, action: Callable[[Any], None]) -> None:
    """Calls `action` with the module, now or when it is imported. `action` must not raise."""
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, action))
