"""Tickets: tensors by which a derivative finds the run of `forward` that it belongs to.

Autograd can save a ticket, vmap can stack it and a compiled graph can carry it, where what a run leaves behind
may be anything at all.
"""

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from torchrules._errors import RuleError
from torchrules._rule.reading.places import Items, Place, starts_with
from torchrules._rule.reading.reach import Reach, through_packages
from torchrules._rule.record import Outcome, Record
from torchrules._torch import functorch

_serials = itertools.count(1)
_stubs: "weakref.WeakValueDictionary[int, Stub]" = weakref.WeakValueDictionary()


class SideState:
    """What each example's `forward` leaves where a derivative can look: in a global, on a class, in an argument.

    Under vmap every example's forward runs before any derivative, which would find the last example's.
    """

    def __init__(
        self,
        roots: Sequence[Any],
        homes: frozenset[str],
        data: Sequence[Any],
        also: Sequence[Callable[[], Reach]],
    ) -> None:
        self._roots, self._homes, self._data, self._also = roots, homes, data, also
        #: For each place, what it held after each run that changed it. The time before the first is run -1.
        self._history: dict[tuple[int, int], tuple[Place, dict[int, Any]]] = {}
        self._runs = 0
        self._read(-1)

    @property
    def varies(self) -> bool:
        return any(len(held) > 1 for _, held in self._history.values())

    def note_run(self) -> int:
        """Record what the `forward` that has just run left behind. Returns that run's number."""
        run, self._runs = self._runs, self._runs + 1
        is_still = all(reach.holds() for reach in self._reaches)
        for place, held in self._history.values():
            if not (is_still and id(place) in self._cheap) and not place.same(
                held[max(held)], now := place.read()
            ):
                held[run] = now
        if not is_still:
            self._read(run)
        return run

    def _read(self, run: int) -> None:
        reach = through_packages(self._roots, self._homes, self._data)
        self._reaches = [reach, *(other() for other in self._also)]
        contents = [pair for each in self._reaches for pair in each.contents]
        for place, held in (
            *contents,
            *reach.values(t for t in reach.tensors if functorch.raw(t) is t),
        ):
            self._history.setdefault((id(place.owner), place.index), (place, {run: held}))
        known = {id(place.owner) for place, _ in contents}
        self._cheap = {id(place) for place, _ in self._history.values() if id(place.owner) in known}

    @contextlib.contextmanager
    def as_left_by(self, run: int) -> Iterator[None]:
        """Put back what that run left, for its derivative. Afterwards restore the latest, with its changes."""
        swaps = []
        for place, held in self._history.values():
            if len(held) > 1:
                then = latest = place.read()
                # What differs from the first, the previous or the last run's is this run's own.
                others = [max(held)] if isinstance(place, Items) else [min(held), run - 1, max(held)]
                for other in others:
                    then = place.merged(_after(held, other), _own_view(place, held, run), then)
                place.write(then)
                swaps.append((place, then, latest))
        try:
            yield
        finally:
            for place, then, latest in swaps:
                now = place.read()
                place.write(latest if place.same(then, now) else place.merged(then, now, latest))


def _after(held: dict[int, Any], run: int) -> Any:
    return held[run] if run in held else held[max((each for each in held if each < run), default=min(held))]


def _own_view(place: Place, held: dict[int, Any], run: int) -> Any:
    after, before = _after(held, run), _after(held, run - 1)
    if not isinstance(place, Items) or run <= min(held) or not starts_with(after, before):
        return after
    # Where the runs add to a stack or a queue, each must find its own items and not its neighbours'.
    return [*held.get(-1, ()), *after[len(before) :]]


class Stub:
    """What a ticket's number leads to. It lives as long as the ticket's memory, or the call, holds it."""

    def __init__(self, outcome: Outcome, side_state: SideState | None) -> None:
        self.outcome, self.side_state = outcome, side_state
        self.run = side_state.note_run() if side_state else 0
        self.number = next(_serials)
        _stubs[self.number] = self


def attach_stubs(ticket: Tensor, stubs: Sequence[Stub]) -> None:
    vars(ticket.untyped_storage())["stubs"] = stubs


@contextlib.contextmanager
def redeemed(call: Record, ticket: Tensor) -> Iterator[Record]:
    """Give the call as the ticket's run of `forward` left it."""
    with functorch.Outside():
        number = int(functorch.raw(ticket).detach())
    if not number:  # That run went as predicted, and left nothing.
        yield call.replace(outcome=call.outcome._replace(by_ticket=False))
        return
    # Under a checkpoint the ticket is that of the recomputation, but autograd keeps a Function's first `ctx`.
    stub = call.stubs[0] if call.definition.is_converted and len(call.stubs) == 1 else _stubs.get(number)
    if stub is None:
        raise RuleError(
            f"{call.name} has lost what its forward left for the derivative, since its saved tensors were copied.\n"
            "Leave the call uncompiled, or out of the saved-tensor hooks."
        )
    with stub.side_state.as_left_by(stub.run) if stub.side_state else contextlib.nullcontext():
        yield call.replace(
            outcome=stub.outcome._replace(has_ticket=True, kept_inputs=call.outcome.kept_inputs)
        )
