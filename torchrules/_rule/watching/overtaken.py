"""Refuse a derivative that takes from outside the rule a value which is no longer that of its own `forward`.

The next call may have replaced what `forward` stored on its class, or other code changed a setting that it read.
"""

import contextlib
import functools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from torchrules._errors import RuleError
from torchrules._rule.primitives.primitive import Seeds
from torchrules._rule.reading.definition import Method
from torchrules._rule.reading.places import Change, Elements, Entries
from torchrules._rule.reading.reach import Reach
from torchrules._rule.reading.settings import Contents, Settings
from torchrules._rule.record import Record
from torchrules._rule.watching.draws import RandomState
from torchrules._rule.watching.run import MethodRun
from torchrules._rule.watching.second_run import (
    Direction,
    has_changed,
    name_of,
    refuse_if_different,
    second_run,
    taken_back,
)
from torchrules._structures.kinds import is_array
from torchrules._torch import eager, functorch
from torchrules._torch.compiler import tracing
from torchrules._torch.sharding import is_distributed


def settings_for(run: MethodRun) -> Settings | None:
    """What the derivative of this `forward` may need to find unchanged.

    Code that keeps or writes a log may read a value for that alone. Of such code, only what it stored counts.
    """
    call, definition = run.call, run.call.definition
    if not call.differentiated or definition.is_converted or (call.traced and not call.defers_derivative):
        return None
    is_closed = call.is_closed(definition.forward) and not call.attributes
    if tracing() or (is_closed and not definition.forward.proof().reads_settings):
        return None
    brought, attributes = call.brought(), _attributes(call)
    if not (run.changes or attributes):
        return definition.settings(definition.reach(brought), brought)
    reaches = run.reaches() if run.changes else [definition.reach(brought)]
    arrays = definition.shared_arrays(brought) if any(reach.arrays for reach in reaches) else ()
    if not run.changes:
        is_plain = not reaches[0].has_side_effects()
        return Settings([*reaches[0].contents, *attributes] * is_plain, arrays)
    # A derivative gets a copy of an argument, and the graph must not keep a tensor alive.
    own = set(map(id, run.parts().values()))
    stored = [
        each._replace(place=Entries(each.place.holder, each.place.holder))
        if isinstance(each.place.owner, Tensor)
        else each
        for each in run.changes
        if id(each.place.owner) not in own and isinstance(each.place, Entries)
    ]
    settings = Settings((), arrays, stored)
    return None if settings.is_empty else settings


def _attributes(call: Record) -> Contents:
    places = [Entries(held, held) for _, held in call.appearances.values()]
    return [(place, place.read()) for place in places] if any(place.holder for place in places) else []


class _Trial(NamedTuple):
    changes: Sequence[Change]

    def around(self, run: MethodRun) -> contextlib.AbstractContextManager[None]:
        return taken_back(run, self.changes)


def with_its_settings(direction: Direction) -> Direction:
    """The direction, made to raise if its result depends on a setting that has changed since `forward`."""

    @functools.wraps(direction)
    def run(call: Record, saved: Sequence[Tensor], seeds: Seeds, needs: Sequence[bool]) -> Seeds:
        settings = call.outcome.settings
        if not (settings and (found := _changed(call, settings))):
            return direction(call, saved, seeds, needs)
        reach = _reach_of_derivatives(call)
        call, state = call.replace(is_last_use=False), RandomState(reach)
        results = direction(call, saved, seeds, needs)
        can_repeat = reach.holds() and not (reach.has_side_effects() or _communicates(call, reach))
        if not can_repeat:  # Then a number may be for a log, and what it changes too is its own.
            found = [
                (key, change)
                for key, change in found
                if _is_data(key, change, settings) and not has_changed(change.place, key, change.after)
            ]
        if not found:
            return results
        key, (place, _, _) = found[0]
        what = "an array" if isinstance(place, Elements) else name_of("", place, key)
        refusal = functools.partial(_refusal, call, call.definition.derivatives[0], what)
        changes = [
            each._replace(after=each.place.read()) if isinstance(each.place, Elements) else each
            for _, each in found
        ]
        trial = functools.partial(direction, call.replace(comparison=_Trial(changes)), saved, seeds, needs)
        if not can_repeat or (others := second_run(trial, state)) is None:
            raise refusal()
        return refuse_if_different(results, others, refusal)

    return run


def _communicates(call: Record, reach: Reach) -> bool:
    return call.outcome.communicates or (reach.is_distributed and is_distributed())


def _is_data(key: Any, change: Change, settings: Settings) -> bool:
    """Whether it is to an array's elements, or replaces a tensor or an array that `forward` stored."""
    if isinstance(change.place, Elements):
        return True
    old = None if settings.has_contents else change.before[key]
    return (isinstance(old, Tensor) or is_array(old)) and not _is_equal(old, change.after[key])


def _is_equal(old: Any, now: Any) -> bool:
    """Whether they hold the same values, as after a checkpoint has stored them again."""
    with functorch.Outside():
        return type(old) is type(now) and Elements(old, old).same(Elements(old, old).read(), now)


def _reach_of_derivatives(call: Record) -> Reach:
    kept = [each for _, slot in call.outcome.residuals if slot.kind == "structure" for each in slot.code()]
    functions = [method.function for method in call.definition.derivatives]
    data = [*(attributes for _, attributes in call.appearances.values()), *kept]
    return Reach([*functions, *call.brought()], call.definition.homes, data)


def _changed(call: Record, settings: Settings) -> list[tuple[Any, Change]]:
    """The changes since `forward` to what it used and a derivative may read, each with its key."""
    definition, brought, attributes = call.definition, call.brought(), _attributes(call)
    found = settings.replaced()
    if settings.has_contents:
        reach = definition.reach(brought)
        if not attributes and definition.settings(reach, brought) is settings:
            return []
        # This `forward` assigned nothing, so what the rule's code assigns to is a derivative's own.
        found = [
            pair for pair in settings.changes([*reach.contents, *attributes]) if pair[0] not in reach.assigned
        ]
        if found:
            first = Reach(
                [definition.forward.function, *brought], definition.homes, [p.holder for p, _ in attributes]
            )
            found = [(key, change) for key, change in found if first.covers(change) and first.names(key)]
    if found:
        second = _reach_of_derivatives(call)
        found = [
            (key, each) for key, each in found if second.covers(each) and second.may_load(key, each.place)
        ]
    return found + [(None, change) for change in settings.changed_arrays()]


class Overtaken:
    """Raises if a run of a derivative reads an outside tensor that was changed in place after `forward` read it."""

    def __init__(self, call: Record, method: Method) -> None:
        self._call, self._method = call, method
        #: Those tensors, each with the version that it has now.
        self.tensors = [
            (tensor, now)
            for tensor, then in call.outcome.effects.read
            if (now := eager.version(tensor)) != then
        ]

    def finish(self, read: Collection[int]) -> None:
        """`read` has the ids of the tensors that ops have read. One that the derivative changes too is its own."""
        for tensor, version in self.tensors:
            if id(tensor) in read and eager.version(tensor) == version:
                raise _refusal(self._call, self._method, "a tensor")


def _refusal(call: Record, method: Method, what: str) -> RuleError:
    return call.definition.error(
        method,
        f"reads {what} from outside, which has changed since its own forward ran.",
        "Have forward return a copy with torchrules.keep, or make the change after the backward pass. "
        "If the derivative is meant to differ, give it a setting that forward does not read.",
    )
