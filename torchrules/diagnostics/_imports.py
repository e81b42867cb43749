"""The import hook by which the doctor learns that a module is being imported."""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class ImportHook:
    """Runs each module whose name it `wants` inside `context(spec)`, unless that returns `None`."""

    def __init__(
        self,
        wants: Callable[[str], bool],
        context: Callable[[ModuleSpec], AbstractContextManager[None] | None],
    ) -> None:
        self._wants = wants
        self._context = context

    def apply(self) -> None:
        if self not in sys.meta_path:
            sys.meta_path = [self, *sys.meta_path]

    def undo(self) -> None:
        if self in sys.meta_path:
            # A new list, since an import further up the stack may be iterating over the old one.
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        is_wanted = self._wants(name) and self in sys.meta_path
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if is_wanted else ():
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                if spec.loader is not None and (context := self._context(spec)):
                    spec.loader = _Loader(spec.loader, context)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, loader: Any, context: AbstractContextManager[None]) -> None:
        self._loader = loader
        self._context = context

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        with self._context:
            self._loader.exec_module(module)
