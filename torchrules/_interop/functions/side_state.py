"""What a Function's forward leaves for its derivatives elsewhere than on `ctx`: on its class, or in a global.

Under vmap every example's forward runs before any backward, so each backward would find the last example's.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from torchrules._interop.functions.contents import BEFORE_ALL, Contents, contents_of
from torchrules._interop.functions.reachable import ABSENT, Place, reachable
from torchrules._torch import function_context

#: A place by the identity of its owner, which may be a dict.
_Address = tuple[int, Any]


class SideState:
    """Whatever the runs assign to or change in place is put back for the derivatives of each."""

    def __init__(self, function: Any) -> None:
        self._function = function
        self._names: set[str] = {"__call__"}
        self._places: dict[_Address, Place] = {}
        #: What each run left in the places that its derivatives can reach.
        self._left: list[dict[_Address, Any]] = []
        self._reassigned: set[_Address] = set()
        #: By the id of the tensor or collection.
        self._contents: dict[int, Contents] = {}
        for place, value in self._reachable(None):
            if place.key in self._names:
                self._note_contents(value, BEFORE_ALL)

    def note_run(self, ctx: object) -> None:
        """Call it after each forward."""
        previous = self._left[-1] if self._left else {}
        left = {}
        for place, value in self._reachable(ctx):
            address = id(place.owner), place.key
            self._places[address], left[address] = place, value
            if previous.get(address, value) is not value:
                self._reassigned.add(address)
            if place.key in self._names:
                self._note_contents(value, len(self._left))
        self._left.append(left)

    @contextlib.contextmanager
    def as_left_by(self, run: int) -> Iterator[None]:
        """Around a derivative of that run."""
        swaps = [
            (self._places[address], self._left[run].get(address, ABSENT)) for address in self._reassigned
        ]
        latest = [place.get() for place, _ in swaps]
        for place, value in swaps:
            place.set(value)
        try:
            with contextlib.ExitStack() as restored:
                for contents in self._contents.values():
                    if contents.varies:
                        restored.enter_context(contents.as_left_by(run))
                yield
        finally:
            for (place, value), replaced in zip(swaps, latest):
                if place.get() is value:  # Otherwise the derivative has assigned to it, and that stands.
                    place.set(replaced)

    def _reachable(self, ctx: object) -> list[tuple[Place, Any]]:
        function = self._function
        return reachable([ctx, function, function_context.backward_of(function), function.jvp], self._names)

    def _note_contents(self, value: object, run: int) -> None:
        if id(value) in self._contents:
            self._contents[id(value)].note_run(run)
        elif (contents := contents_of(value, run)) is not None:
            self._contents[id(value)] = contents
