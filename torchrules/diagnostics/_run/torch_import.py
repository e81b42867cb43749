"""Waiting for the script's own `import torch`.

Scripts set OMP_NUM_THREADS and the like before that import. Were the doctor to import torch first, those
settings would be lost and results could change.
"""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class AfterTorchImport:
    """Calls `callback` once, when torch is ready. Until then it is a finder on `sys.meta_path`."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback
        self._loading = 0

    def install(self) -> None:
        if "torch" in sys.modules:
            self._callback()
        else:
            sys.meta_path.insert(0, self)

    def cancel(self) -> bool:
        """Stop waiting. Returns whether it still was."""
        waiting = self in sys.meta_path
        # A new list, since an import further up the stack may be iterating over the old one.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
        return waiting

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # Where a module of ours imports torch, wait for that module too: the callback may need it whole.
        if name != "torch" and not name.startswith("torchrules."):
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if spec.loader is not None:
                    loader: Any = _Loader(spec.loader, self._execute)
                    spec.loader = loader
                return spec
        return None

    def _execute(self, loader: Any, module: ModuleType) -> None:
        self._loading += 1
        try:
            loader.exec_module(module)
        finally:
            self._loading -= 1
        if not self._loading and "torch" in sys.modules and self.cancel():
            self._callback()


class _Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, loader: Any, execute: Callable[[Any, ModuleType], None]) -> None:
        self._loader = loader
        self._execute = execute

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._execute(self._loader, module)
