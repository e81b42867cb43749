"""Replacing attributes, and putting them back."""

from collections.abc import Callable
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
