"""The short way for the events of a routine step, which are nearly all those of a long training.

Each call of a Python function from a patch shows in the doctor's cost, so here a run is one addition.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torchrules._torch import patch_points
from torchrules._torch.frames import never_compile

#: Adds so many runs of a Function's forward, and of its backward.
Counter = Callable[[int, int], None]
_MOST_COUNTED = 64


class _Replaying(threading.local):
    depth = 0


replaying = _Replaying()


@contextmanager
def uncounted() -> Iterator[None]:
    """Keep the doctor's own runs of a Function out of the counts and the record."""
    replaying.depth += 1
    try:
        yield
    finally:
        replaying.depth -= 1


class Pending:
    """The runs of one Function that its counters have yet to hear of, and the quickest ways to run it."""

    __slots__ = ("apply", "counters", "forward", "is_plain", "vjp")

    def __init__(self, function: type, counters: list[Counter]) -> None:
        self.counters, self.forward, self.vjp = counters, 0, 0
        self.apply, self.is_plain = (
            patch_points.native_apply(function),
            patch_points.has_plain_backward(function),
        )


#: The Functions whose runs are only counted just now.
pending: dict[type, Pending] = {}
#: How many runs of a backward have gone this way.
derivatives = 0
#: Another thread may still add a run to one of these.
_retired: list[Pending] = []


def count_only(function: type, counters: list[Counter]) -> None:
    if len(pending) < _MOST_COUNTED:
        pending.setdefault(function, Pending(function, counters))


def settle() -> None:
    """Bring the counters up to date."""
    for runs in (*_retired, *pending.values()):
        forward, vjp, runs.forward, runs.vjp = runs.forward, runs.vjp, 0, 0
        for counter in runs.counters if forward or vjp else ():
            counter(forward, vjp)


def ask_again() -> None:
    """Send the next run of each Function the long way, since a listener may now want more than its count."""
    settle()
    _retired[:] = pending.values()
    pending.clear()


never_compile(settle, nor_callees=True)
