"""Refuse a derivative that takes from outside the rule a value which is no longer that of its own `forward`.

The next call may have replaced what `forward` stored on its class, or other code changed a setting that it read.
"""

import functools
from collections import deque
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torchrules._errors import RuleError
from torchrules._rule.primitives.primitive import Seeds
from torchrules._rule.reading.definition import Method
from torchrules._rule.reading.places import Change, Elements, Entries, Items, Place, changed_keys, changes
from torchrules._rule.reading.reach import Reach
from torchrules._rule.reading.settings import Contents, Settings
from torchrules._rule.record import Outcome, Record
from torchrules._rule.watching.draws import RandomState
from torchrules._rule.watching.evaluations import OtherResults
from torchrules._rule.watching.run import MethodRun
from torchrules._rule.watching.second_run import (
    Direction,
    Trial,
    has_changed,
    name_of,
    refuse_if_different,
    second_run,
)
from torchrules._structures.kinds import is_array, may_share_memory
from torchrules._torch import eager, functorch
from torchrules._torch.compiler import tracing
from torchrules._torch.sharding import is_distributed


def settings_for(run: MethodRun, outcome: Outcome) -> Settings | None:
    """What the derivative of this `forward` may need to find unchanged."""
    call, definition = run.call, run.call.definition
    if not call.differentiated or definition.is_converted or (call.traced and not call.defers_derivative):
        return None
    kept, kept_arrays = _kept_arguments(call, outcome)
    is_closed = call.is_closed(definition.forward) and not (call.attributes or kept)
    # A fused `forward` is guarded on its settings, so each run has those of its trace.
    is_trial = tracing() and (call.defers_forward or definition.forward.opaque or not call.traced)
    if is_trial or (is_closed and not definition.forward.proof().reads_settings):
        return None
    brought, attributes = call.brought(), [*_attributes(call), *kept]
    reach = definition.reach(brought)
    if not (run.changes or attributes or kept_arrays):
        return definition.settings(reach, brought)
    has_arrays = any(each.arrays for each in (reach, *run.reaches()))
    arrays = [*(definition.shared_arrays(reach, brought) if has_arrays else ()), *kept_arrays]
    # A derivative has only a copy of any other part of an argument, and the graph must not keep a tensor alive.
    shared = (id(place.owner) for place, _ in (*kept, *reach.contents))
    own = set(map(id, run.parts().values())).difference(shared) if run.changes else ()
    stored = [
        each._replace(place=Entries(each.place.holder, each.place.holder))
        if isinstance(each.place.owner, Tensor)
        else each
        for each in run.changes
        if id(each.place.owner) not in own and isinstance(each.place, Entries)
    ]
    filled = _filled([each for each in run.changes if not isinstance(each.place.holder, list | deque)])
    read = [pair for pair in (*reach.readable(), *attributes) if id(pair[0].holder) not in filled]
    settings = Settings(read, arrays, stored)
    return None if settings.is_empty else settings


def _filled(found: Sequence[Change]) -> set[int]:
    """The ids of the lists and the tables that have changed, apart from tables by name, which hold settings too."""
    return {
        id(place.holder)
        for place, before, after in found
        if isinstance(place, Items)
        or (isinstance(place, Entries) and not all(type(key) is str for key in changed_keys(before, after)))
    }


def _attributes(call: Record) -> Contents:
    places = [Entries(held, held) for _, held in call.appearances.values()]
    return [(place, place.read()) for place in places] if any(place.holder for place in places) else []


def _kept_arguments(call: Record, outcome: Outcome) -> tuple[Contents, list[Place]]:
    """The parts of the arguments that the derivative gets by reference, in residuals: their contents, and arrays."""
    kept = [] if call.has_plain_arguments else _kept_objects(outcome)
    if not (kept and (own := call.tensor_free_parts())):
        return [], []
    reach, theirs = Reach((), frozenset(), kept), list(filter(is_array, own.values()))
    arrays = [place for place in reach.arrays if any(may_share_memory(place.holder, each) for each in theirs)]
    return [(place, held) for place, held in reach.readable() if id(place.owner) in own], arrays


def _kept_objects(outcome: Outcome) -> list[Any]:
    return [each for _, slot in outcome.residuals if slot.kind == "structure" for each in slot.code()]


def with_its_settings(direction: Direction) -> Direction:
    """The direction, made to raise if its result depends on a setting that has changed since `forward`."""

    @functools.wraps(direction)
    def run(call: Record, saved: Sequence[Tensor], seeds: Seeds, needs: Sequence[bool]) -> Seeds:
        settings = call.outcome.settings
        if not (settings and (found := changed_for_forward(call, settings))):
            return direction(call, saved, seeds, needs)
        reach = _reach_of_derivatives(call)
        found = [
            (key, each)
            for key, each in found
            if isinstance(each.place, Elements) or (reach.covers(each) and reach.may_load(key, each.place))
        ]
        if not found:
            return direction(call, saved, seeds, needs)
        call, state = call.replace(is_last_use=False), RandomState(reach)
        # What it adds to `w.main_grad` is a result too, which a second run would not show.
        outlets = [
            each for _, held in _attributes(call) for each in held.values() if isinstance(each, Tensor)
        ]
        versions, arrays = eager.versions(outlets), reach.values()
        try:
            results = direction(call, saved, seeds, needs)
        except OtherResults as error:
            raise _refusal_of(call, *found[0]) from error
        acts = reach.has_side_effects() or _communicates(call, reach) or eager.versions(outlets) != versions
        own = [*reach.changes(), *changes(arrays)]
        filled = _filled(own)
        found = [
            (key, change)
            for key, change in found
            if (not acts and isinstance(change.place, Elements))
            or not (
                id(change.place.holder) in filled
                or has_changed(change.place, key, change.after)
                or _is_equal(key, change)
            )
        ]
        if not found:
            return results
        refusal = functools.partial(_refusal_of, call, *found[0])
        theirs = [
            each._replace(after=each.place.read()) if isinstance(each.place, Elements) else each
            for _, each in found
        ]
        trial = functools.partial(
            direction, call.replace(comparison=Trial([*theirs, *own])), saved, seeds, needs
        )
        if acts or (others := second_run(trial, state)) is None:
            raise refusal()
        return refuse_if_different(results, others, refusal)

    return run


def _refusal_of(call: Record, key: Any, change: Change) -> RuleError:
    what = "an array" if isinstance(change.place, Elements) else name_of("", change.place, key)
    return changed_since_forward(call, call.definition.derivatives[0], what)


def _communicates(call: Record, reach: Reach) -> bool:
    return call.outcome.communicates or (reach.is_distributed and is_distributed())


def _is_equal(key: Any, change: Change) -> bool:
    """Whether a tensor or an array has made way for one with the same values, as when a checkpoint stores it again."""
    if not isinstance(change.place, Entries):
        return False
    old, now = change.before.get(key), change.after.get(key)
    if not (type(old) is type(now) and (is_array(old) or isinstance(old, Tensor))):
        return False
    with functorch.Outside():
        return Elements(old, old).same(Elements(old, old).read(), now)


def _reach_of_derivatives(call: Record) -> Reach:
    functions = [method.function for method in call.definition.derivatives]
    data = [*(attributes for _, attributes in call.appearances.values()), *_kept_objects(call.outcome)]
    return Reach([*functions, *call.brought()], call.definition.homes, data)


def changed_for_forward(call: Record, settings: Settings) -> list[tuple[Any, Change]]:
    """The changes to what `forward` used since these settings were noted, each with its key."""
    definition, brought = call.definition, call.brought()
    attributes = [*_attributes(call), *_kept_arguments(call, call.outcome)[0]]
    found = settings.replaced()
    if settings.has_contents:
        reach = definition.reach(brought)
        if not attributes and reach.settings is settings and settings.arrays_hold():
            return []
        taken = {(id(change.place.holder), key) for key, change in found}
        others = [
            (key, change)
            for key, change in settings.changes([*reach.readable(), *attributes])
            if (id(change.place.holder), key) not in taken
        ]
        if others:
            first = Reach(
                [definition.forward.function, *brought], definition.homes, [p.owner for p, _ in attributes]
            )
            found += [
                (key, change)
                for key, change in others
                if first.covers(change) and first.names(key, change.place)
            ]
    return found + [(None, change) for change in settings.changed_arrays()]


def changed_since_forward(call: Record, method: Method, what: str) -> RuleError:
    return call.definition.error(
        method,
        f"reads {what} from outside, which has changed since its own forward ran.",
        "Have forward return a copy with torchrules.keep, or make the change after the backward pass. "
        "If the derivative is meant to differ, give it a setting that forward does not read.",
    )
