"""Replacing attributes, and putting them back."""

import importlib.abc
import importlib.machinery
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

_ABSENT = object()


class Patch:
    """One attribute, replaced by `wrap(original)`. On a class, the original is the raw descriptor."""

    def __init__(self, point: tuple[Any, str], wrap: Callable[[Any], Any]) -> None:
        self._owner, self._name = point
        self._wrap = wrap
        self._original: Any = _ABSENT
        self._replacement: Any = None
        self._applied = False

    def apply(self) -> None:
        if self._applied:
            return
        current = vars(self._owner).get(self._name, _ABSENT)
        if self._replacement is None or current is not self._original:
            self._original = current
            self._replacement = self._wrap(None if current is _ABSENT else current)
        setattr(self._owner, self._name, self._replacement)
        self._applied = True

    def undo(self) -> None:
        # Under someone else's later patch ours stays, and passes calls through while nobody listens.
        if not self._applied or vars(self._owner).get(self._name) is not self._replacement:
            return
        if self._original is _ABSENT:
            delattr(self._owner, self._name)
        else:
            setattr(self._owner, self._name, self._original)
        self._applied = False


class AroundImport(importlib.abc.MetaPathFinder):
    """Runs the first import of one module inside a context."""

    def __init__(self, name: str, context: Callable[[], AbstractContextManager[None]]) -> None:
        self._name = name
        self._context = context

    def apply(self) -> None:
        if self._name not in sys.modules and self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def undo(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> Any:
        if name != self._name:
            return None
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path)
        if spec is not None:
            execute = spec.loader.exec_module

            def exec_module(module: Any) -> None:
                del spec.loader.exec_module
                with self._context():
                    execute(module)

            spec.loader.exec_module = exec_module
        return spec
