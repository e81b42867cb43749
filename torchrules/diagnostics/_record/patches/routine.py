"""Counts the runs of Functions without telling any listener, as nearly all steps of a long training allow.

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
    """The runs of one Function that are not yet added to its counters, and its `apply` without any patch."""

    __slots__ = ("apply", "counters", "forward", "is_plain", "vjp")

    def __init__(self, function: type, counters: list[Counter]) -> None:
        self.counters, self.forward, self.vjp = counters, 0, 0
        self.apply, self.is_plain = (
            patch_points.native_apply(function),
            patch_points.has_plain_backward(function),
        )


#: The Functions whose runs are only counted just now.
pending: dict[type, Pending] = {}
#: How many runs of any backward have been counted here.
derivatives = 0
#: The entries that `ask_again` last took out of `pending`. Another thread may still add a run to one.
_retired: list[Pending] = []


def count_only(function: type, counters: list[Counter]) -> None:
    """From now on only count the runs of this Function, and add them to `counters` at `settle`."""
    if len(pending) < _MOST_COUNTED:
        pending.setdefault(function, Pending(function, counters))


def settle() -> None:
    """Bring the counters up to date."""
    for runs in (*_retired, *pending.values()):
        forward, vjp, runs.forward, runs.vjp = runs.forward, runs.vjp, 0, 0
        for counter in runs.counters if forward or vjp else ():
            counter(forward, vjp)


def ask_again() -> None:
    """Announce the next run of each Function to the listeners, since one may now want more than its count."""
    settle()
    _retired[:] = pending.values()
    pending.clear()


never_compile(settle, nor_callees=True)
