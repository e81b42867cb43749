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
from torchrules._torch import eager
from torchrules._torch.compiler import tracing
from torchrules._torch.sharding import is_distributed


def settings_for(call: Record) -> Settings | None:
    """What the derivative of a `forward` that has just run may need to find unchanged."""
    definition = call.definition
    if not call.differentiated or definition.is_converted or (call.traced and not call.defers_derivative):
        return None
    is_closed = call.is_closed(definition.forward) and not call.attributes
    if tracing() or (is_closed and not definition.forward.proof().reads_settings):
        return None
    brought = call.brought()
    if not (attributes := _attributes(call)):
        return definition.settings(brought)
    return Settings([*definition.reach(brought).contents, *attributes], definition.shared_arrays(brought))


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
        reach = call.definition.reach(call.brought())
        call, state = call.replace(is_last_use=False), RandomState(reach)
        results = direction(call, saved, seeds, needs)
        # What the derivative changes too is a count or a log. An array may be scratch space, or be used up.
        can_repeat = not (call.outcome.communicates or (reach.is_distributed and is_distributed()))
        found = [
            (key, change)
            for key, change in found
            if not has_changed(change.place, key, change.after)
            or (can_repeat and isinstance(change.place, Elements))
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


def _changed(call: Record, settings: Settings) -> list[tuple[Any, Change]]:
    """The changes since `forward` to what it names and a derivative may read, each with its key."""
    definition, brought, attributes = call.definition, call.brought(), _attributes(call)
    if not attributes and definition.settings(brought) is settings:
        return []
    reach = definition.reach(brought)
    found = list(settings.changes([*reach.contents, *attributes]))
    kept = [each for _, slot in call.outcome.residuals if slot.kind == "structure" for each in slot.code()]
    found = [(key, change) for key, change in found if kept or reach.may_load(key)]
    if found:
        data = [place.holder for place, _ in attributes]
        first = Reach([definition.forward.function, *brought], definition.homes, data)
        functions = [method.function for method in definition.derivatives]
        second = Reach([*functions, *brought], definition.homes, [*data, *kept])
        found = [
            (key, change)
            for key, change in found
            if first.covers(change)
            and first.names(key)
            and second.covers(change)
            and second.may_load(key, change.place)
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
        "Have forward return a copy with torchrules.keep, or make the change after the backward pass.",
    )
