"""What a Function's forward leaves for its derivatives elsewhere than on `ctx`: on its class, or in a global.

Under vmap every example's forward runs before any backward, so each backward would find the last example's.
"""

import collections
import contextlib
import operator
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from torchrules._errors import RuleError
from torchrules._interop.functions.reachable import ABSENT, Place, reachable
from torchrules._torch import eager, function_context

#: A place by the identity of its owner, which may be a dict.
_Address = tuple[int, Any]
_COLLECTIONS = (list, collections.deque, set)


class SideState:
    """A place that the runs assign to is put back for each of them. A change in place is an error."""

    def __init__(self, function: Any) -> None:
        self._function = function
        self._names: set[str] = {"__call__"}
        self._places: dict[_Address, Place] = {}
        #: What each run left in the places that its derivatives can reach.
        self._left: list[dict[_Address, Any]] = []
        self._reassigned: set[_Address] = set()
        #: By id, each tensor's version and each collection's items when it was first seen.
        self._marks: dict[int, Any] = {}
        #: By id, those that a later run changed, each with its name.
        self._changed: dict[int, tuple[Any, str]] = {}

    def note_run(self, ctx: object) -> None:
        """Call it after each forward."""
        function = self._function
        roots = [ctx, function, function_context.backward_of(function), function.jvp]
        previous = self._left[-1] if self._left else {}
        left = {}
        for place, value in reachable(roots, self._names):
            address = id(place.owner), place.key
            self._places[address], left[address] = place, value
            if previous.get(address, value) is not value:
                self._reassigned.add(address)
            if value is not ABSENT and place.key in self._names and self._has_changed(value):
                self._changed[id(value)] = value, place.key
        self._left.append(left)

    @contextlib.contextmanager
    def as_left_by(self, run: int) -> Iterator[None]:
        """Around a derivative of that run."""
        swaps = [
            (self._places[address], self._left[run].get(address, ABSENT)) for address in self._reassigned
        ]
        latest = [place.get() for place, _ in swaps]
        lengths = {
            key: len(value) for key, (value, _) in self._changed.items() if not isinstance(value, Tensor)
        }
        for place, value in swaps:
            place.set(value)
        try:
            yield
        finally:
            for (place, value), replaced in zip(swaps, latest):
                if place.get() is value:  # Otherwise the derivative has assigned to it, and that stands.
                    place.set(replaced)
        self._refuse_changes(lengths)

    def _has_changed(self, value: object) -> bool:
        if isinstance(value, Tensor):
            return bool(self._marks.setdefault(id(value), eager.version(value)) != eager.version(value))
        if isinstance(value, _COLLECTIONS):
            items = self._marks.setdefault(id(value), list(value))
            return len(items) != len(value) or not all(map(operator.is_, items, value))
        return False

    def _refuse_changes(self, lengths: dict[int, int]) -> None:
        """`lengths` are those of the changed collections before the derivative ran."""
        for key, length in lengths.items():
            if len(self._changed[key][0]) > length:  # The derivative adds to it too, so it is a log.
                del self._changed[key]
        if self._changed:
            _, name = next(iter(self._changed.values()))
            raise RuleError(
                f"{self._function.__name__}.forward changes `{name}` in place, and its derivative uses it, so "
                "under vmap one example would get another's.\nKeep a copy on ctx, and use that instead."
            )
