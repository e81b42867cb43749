"""Check a derivative that differentiates code by itself against the counts and flags that `forward` advanced."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from torchrules._errors import RuleError
from torchrules._rule.primitives.primitive import Seeds
from torchrules._rule.reading.failures import one_step_ahead
from torchrules._rule.reading.places import Change, Elements, Entries, Items, Place, changed_keys, places_of
from torchrules._rule.reading.reach import Reach
from torchrules._rule.reading.settings import only
from torchrules._rule.record import Advance, Record
from torchrules._rule.watching.draws import RandomState
from torchrules._rule.watching.evaluations import OtherResults
from torchrules._rule.watching.reruns import addresses_of, place_at
from torchrules._rule.watching.run import MethodRun
from torchrules._rule.watching.second_run import (
    Direction,
    has_changed,
    name_of,
    refuse_if_different,
    second_run,
    taken_back,
)
from torchrules._structures.classes import is_plain_value


def advances(found: Sequence[Change], parts: Callable[[], Mapping[str, Any]]) -> list[Advance]:
    """The changes to values that hold no tensor. One to any of the `parts` of an argument is known by its path."""
    plain: list[tuple[Place, Any, Any, Any]] = []
    for place, before, after in found:
        if isinstance(place, Items) or (isinstance(place, Elements) and before is not after):
            plain.append((place, None, before, after))
        elif isinstance(place, Entries) and not isinstance(place.owner, Tensor):
            plain += [
                (place, key, only(key, before), only(key, after)) for key in changed_keys(before, after)
            ]
    plain = [
        (place, key, before, after)
        for place, key, before, after in plain
        if is_plain_value([place.new_values(before, after), place.new_values(after, before)])
    ]
    addresses = addresses_of([place for place, *_ in plain], parts)
    return [Advance(address, *rest) for address, (_, *rest) in zip(addresses, plain)]


def checked(direction: Direction) -> Direction:
    """The direction, made to raise if it repeats an update of `forward`'s and its result depends on that."""

    @functools.wraps(direction)
    def run(call: Record, saved: Sequence[Tensor], seeds: Seeds, needs: Sequence[bool]) -> Seeds:
        if call.comparison or not call.outcome.effects.advanced:
            return direction(call, saved, seeds, needs)
        comparison = Comparison(call)
        call = call.replace(comparison=comparison)
        work = functools.partial(direction, call, saved, seeds, needs)
        try:
            results = work()
        except OtherResults as error:
            if comparison.doubtful and not (comparison.repeated or call.is_last_use):
                comparison.tried(work)  # That may tell which value is to blame.
            if comparison.repeated is None:
                raise
            raise comparison.refusal() from error
        if not comparison.doubtful:
            return results
        was_repeated = comparison.repeated is not None
        others = None if call.is_last_use else comparison.tried(work)
        if others is None and was_repeated:
            raise comparison.refusal()
        if others is None or comparison.repeated is None:
            return results
        return refuse_if_different(results, others, comparison.refusal)

    return run


class Comparison:
    """What the real runs of a derivative, and then its trial runs, do with the values that `forward` advanced."""

    is_trial = False
    #: The name of a doubtful value that the derivative has changed too.
    repeated: str | None = None

    def __init__(self, call: Record) -> None:
        self._definition, self._advanced = call.definition, call.outcome.effects.advanced
        #: Whether the derivative may do what cannot be undone, and so must not run twice.
        self.acts = call.outcome.communicates
        #: The positions in `advanced` of those that a run which differentiated may have read.
        self.doubtful: set[int] = set()
        self.draws = RandomState(call.definition.reach(call.brought()))

    def tried(self, work: Callable[[], Seeds]) -> Seeds | None:
        """What the derivative gives from the old values; or `None` if it must not run again, or needs a new one."""
        self.is_trial = not self.acts
        return None if self.acts else second_run(work, self.draws)

    @contextlib.contextmanager
    def around(self, run: MethodRun) -> Iterator[None]:
        """Surround one run of the method. A trial starts from what `forward` found, and leaves nothing behind."""
        changes = self._changes(run.parts())
        if self.is_trial:
            changes = {at: change for at, change in changes.items() if at in self.doubtful}
        with taken_back(run, list(changes.values())) if self.is_trial else contextlib.nullcontext():
            starts = {at: change.place.read() for at, change in changes.items()}
            yield
            if run.differentiates and not self.is_trial:
                changes = self._note_doubts(run, changes)
            copies = [pair for each in run.transformed for pair in each.copies()] if changes else []
            for at, (place, _, _) in changes.items() if run.differentiates else ():
                where, key, _, _ = self._advanced[at]
                twins = [places_of(copy)[place.index] for part, copy in copies if part is place.owner]
                if any(has_changed(each, key, starts[at]) for each in (place, *twins)):
                    self.repeated = name_of("" if isinstance(where, Place) else where[0], place, key)

    def _note_doubts(self, run: MethodRun, changes: dict[int, Change]) -> dict[int, Change]:
        """Those of the changes whose values the run may have read."""
        reach = Reach([run.method.function], self._definition.homes, run.parts().values())
        doubtful = {
            at: change
            for at, change in changes.items()
            if reach.covers(change) and not reach.only_writes(change.place, self._advanced[at].key)
        }
        self.doubtful.update(doubtful)
        self.acts |= run.communicates or reach.may_act
        return doubtful

    def _changes(self, parts: Mapping[str, Any]) -> dict[int, Change]:
        """By position, each advance that is within this run's reach, at its place there."""
        places = [(place_at(where, parts), before, after) for where, _, before, after in self._advanced]
        return {at: Change(place, *rest) for at, (place, *rest) in enumerate(places) if place is not None}

    def refusal(self) -> RuleError:
        return one_step_ahead(self._definition, self._definition.derivatives[0], str(self.repeated))
