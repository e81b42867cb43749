"""Cuts, where the graph ends on the way to a loss, and the search for the one to blame."""

import functools
import heapq
import itertools
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torchrules.diagnostics._analysis.escapes import Reentries, SourceLinks, find_reentries
from torchrules.diagnostics._analysis.graph import (
    STOPS,
    ancestry,
    by_age,
    is_connected,
    is_cut,
    leaves_behind,
    leaves_used_by,
    parameters_used_by,
)
from torchrules.diagnostics._analysis.parameters import is_in_eval_mode, is_in_training_mode
from torchrules.diagnostics._analysis.severity import Sign
from torchrules.diagnostics._model import Location
from torchrules.diagnostics._record.facts import LeafFacts, Pass, Value
from torchrules.diagnostics._record.op_kinds import SUMS
from torchrules.diagnostics._record.stacks import Site

# Of several cuts, the likeliest culprit is the one whose value goes most directly into the loss.
# Each op on the way costs 1, and these are added.
_COST_OF_PYTHON = 4
_COST_OF_MASK = 8
_COST_OF_AGE = 20
_COST_OF_ANOTHER_CUT = 20
_COST_OF_GUESS = 200
_COST_OF_DERIVATIVE = 1000
#: How many cuts at one line are looked at. A loop over parameters makes many.
_MOST_ALIKE = 500
#: How many places are weighed against each other as the cut to blame.
_MOST_PLACES = 40


@dataclass(eq=False)
class Cut:
    """An edge at which the graph ends: `source` has one, and `value`, computed from it, does not lead back."""

    during: Pass
    source: Value
    value: Value
    #: The values from `value` to the loss.
    path: list[Value]
    links: SourceLinks
    #: The way back from Python was not found in the source, only inferred from the order of events.
    guessed: bool
    #: What lost its gradient here, nearest first, and the leaves among that which were meant to have one.
    behind: list[Value] = field(default_factory=list)
    leaves: list[LeafFacts] = field(default_factory=list)

    @property
    def site(self) -> Site | None:
        return self.value.site

    @property
    def is_stored(self) -> bool:
        """Whether the cut value was made before the previous pass of this `backward`, and has been kept since."""
        return self.value.epoch < min(self.during.previous, self.path[-1].epoch)

    @property
    def is_deliberate(self) -> bool:
        """Whether `detach`, `.data` or grad mode made the cut, whose only purpose is to stop gradients."""
        return self.value.op in STOPS or self.value.grad_off is not None

    @property
    def is_behind_eval_mode(self) -> bool:
        """Whether every leaf behind the cut is in eval mode, while the rest of the model is not."""
        in_eval_mode = bool(self.leaves) and all(map(is_in_eval_mode, self.leaves))
        return in_eval_mode and any(map(is_in_training_mode, self.during.received))

    @property
    def is_truncation(self) -> bool:
        """Whether a state is handed from step to step, and is detached by the same expression each time."""
        again = any(value.site is self.site and value.epoch > self.value.epoch for value in self.path)
        trained_at_first = bool(self.leaves) and all(leaf.steps["applied"] for leaf in self.leaves)
        return again and trained_at_first and not any(value.leaf for value in self.path)

    @property
    def blocks_all_training(self) -> bool:
        """Whether no tensor that an optimizer holds gets a gradient."""
        return not any(leaf.optimizers for leaf in self.during.received)

    @property
    def is_in_a_derivative(self) -> bool:
        """Whether the loss is made of an output's derivative, which rightly does not depend on the last bias."""
        is_in_graph = self.value.tracked and not self.value.leaf
        return is_in_graph and any(value.derivative and value.tracked for value in self.path)

    @property
    def is_straight_through(self) -> bool:
        """Whether the cut value goes into a sum where some `x` cancels a copy of itself that has no graph.

        In `x + (f(x) - x).detach()`, and in its rearrangements, the gradient is meant to go round `f`.
        """
        onward = self.path[len(self.untracked_path()) - 1 :]
        total = list(itertools.takewhile(_only_adds, onward))[-1:]
        steps = list(filter(_only_adds, ancestry(total, lambda value, _: _only_adds(value))))
        kept = set(ancestry(total, lambda value, parent: _only_adds(value) and is_connected(value, parent)))
        stopped = {parent for step in steps if step not in kept for parent in step.parents}
        return any("sub" in step.op for step in steps) and not kept.isdisjoint(stopped)

    @property
    def hops(self) -> list[tuple[Value, Value]]:
        """Each value on the path that left torch, with the one that it came back as."""
        return [(left, entry) for left, entry in itertools.pairwise(self.path) if left not in entry.parents]

    def later_cuts(self) -> list[Value]:
        """The ops further along the path that would stop the gradient even if this one did not."""
        return [value for earlier, value in itertools.pairwise(self.path) if _cuts_again(value, earlier)]

    def untracked_path(self) -> list[Value]:
        """The start of `path`, up to and including the first value that has a graph again."""
        end = next((index for index, each in enumerate(self.path) if each.tracked), len(self.path) - 1)
        return self.path[: end + 1]

    def first_op(self, names: Collection[str]) -> Value | None:
        """The first value in `untracked_path` that was made by an op with one of these names."""
        return next((value for value in self.untracked_path() if value.op in names), None)

    def is_inside(self, function_name: str) -> bool:
        """Whether the cut was made in a library function of this name, which the user called."""
        in_library = itertools.takewhile(lambda site: site.whose != "user", self.value.stack)
        return any(site.code.co_name == function_name for site in in_library)


def _is_idle_in_a_rule(value: Value, source: Value) -> bool:
    """Whether `source` is a parameter of a module that a rule took, which sends none a gradient unless it took part."""
    call = value.call
    if call is None or not (call.rule.is_rule and value.tracked and source.leaf):
        return False
    return source not in (*call.inputs, *call.hidden, *call.captured)


def _cuts_again(value: Value, earlier: Value) -> bool:
    """Whether the op that made `value` cuts the graph, or would if its operand `earlier` had one."""
    if earlier.tracked:
        return not value.tracked
    return (
        value.op in STOPS
        or (earlier.floating and not value.floating)
        or value.grad_off not in (None, earlier.grad_off)
    )


@dataclass
class Blame:
    """The line that a fault is blamed on, and what to do there."""

    location: Location | None
    hint: str
    related: list[Location | None] = field(default_factory=list)
    #: What is wrong, where the symptom alone does not say it.
    message: str | None = None
    sign: Sign | None = None
    #: The line may be meant to freeze parameters, so the hint also offers `requires_grad_(False)`.
    may_freeze: bool = False


def _only_adds(value: Value) -> bool:
    return value.op in SUMS or value.op in STOPS


class _Paths(NamedTuple):
    #: Every (value, parent) where the graph ends, likeliest culprit first.
    ends: list[tuple[Value, Value]]
    #: Each value's next step on its cheapest way to the loss.
    onward: dict[Value, Value | None]


class CutSearch:
    """Searches the paths to the loss of one backward pass for the cuts on them."""

    def __init__(self, during: Pass, links: SourceLinks, start: Iterable[Value] | None = None) -> None:
        """With `start`, search from those values in place of the loss, to look at one of its terms."""
        self._during = during
        self._links = links
        self._start = list(during.roots if start is None else start)

    @functools.cached_property
    def values(self) -> list[Value]:
        """The loss and the values that it was computed from, through torch's ops alone."""
        return ancestry(self._start)

    @property
    def reentries(self) -> dict[Value, list[Value]]:
        """For each op, the values that had left for Python and are first used again there."""
        return self._reentries.by_entry

    def all_cuts(self) -> Iterator[Cut]:
        """Every cut, the likeliest culprit first. Their `behind` and `leaves` are not filled in."""
        return itertools.starmap(self._cut, self._paths.ends)

    def likeliest_cuts(self, leaves: set[LeafFacts]) -> list[Cut]:
        """All the cuts at the likeliest line. Within one step, a line with one of `leaves` behind it wins."""
        ends = self._paths.ends
        rivals = (end for end in ends[:_MOST_PLACES] if end[0].epoch == ends[0][0].epoch)
        first = next(
            (value for value, source in rivals if not leaves.isdisjoint(leaves_behind(source))), None
        )
        site = (first or ends[0][0]).site if ends else None
        alike = (self._cut(value, source) for value, source in ends if value.site is site)
        return list(itertools.islice(alike, _MOST_ALIKE))

    def cuts_blocking(self, wanted: set[LeafFacts]) -> list[Cut]:
        """The cuts that are most to blame for the `wanted` leaves having no gradient, each with its leaves."""
        cuts, taken = [], set(self._during.reached)
        # Prefer a cut whose removal is the fix: not a straight-through estimator's, nor one on a path through
        # integers. Leaving torch is more likely a mistake than `detach` is.
        doubts = {
            cut.site: (
                not all(each.floating for each in cut.path),
                cut.is_deliberate and cut.is_straight_through,
                cut.guessed or set(cut.path).isdisjoint(self._during.escapes),
            )
            for cut in self._blocked_paths
        }
        for value, source in sorted(self._paths.ends, key=lambda end: doubts.get(end[0].site, (True,) * 3)):
            if source in taken or _is_idle_in_a_rule(value, source):
                continue
            behind = ancestry(
                [source], lambda each, parent: parent not in taken and is_connected(each, parent)
            )
            taken.update(behind)
            if leaves := [leaf for leaf in self._leaves_among(behind) if leaf in wanted]:
                cuts.append(replace(self._cut(value, source), behind=behind, leaves=leaves))
                wanted = wanted - set(leaves)
        return cuts

    def cuts_beside(self, cut: Cut) -> list[Cut]:
        """The cuts at other lines that block another path from the same leaves to this loss."""
        others = (each for each in self._blocked_paths if each.site is not cut.site and not each.guessed)
        return [
            each
            for each in others
            if all(value.floating for value in each.path)
            and each.value.epoch == cut.value.epoch
            and (each.value.grad_off is None or each.value.grad_off is not cut.value.grad_off)
            and not set(cut.leaves).isdisjoint(leaves_behind(each.source))
        ]

    def cuts_after(self, cut: Cut) -> list[Value]:
        """The ops that cut what was computed from this cut's value, on any path to the loss."""
        later = {cut.value}
        for value in sorted(self.values, key=by_age):
            if value.floating and not later.isdisjoint(value.parents):
                later.add(value)
        return [value for value, source in self._paths.ends if source in later and value in later]

    @functools.cached_property
    def _blocked_paths(self) -> list[Cut]:
        """The likeliest cut at each line, among those whose source got no gradient at all."""
        cuts: dict[Site | None, Cut] = {}
        for value, source in self._paths.ends:
            if value.site not in cuts and source not in self._during.reached and len(cuts) < _MOST_PLACES:
                cuts[value.site] = self._cut(value, source)
        return list(cuts.values())

    def cut_around(self, output: Value) -> Cut | None:
        """The cut that keeps autograd from reaching `output`, although that went into the loss."""
        if output not in self._paths.onward:
            return None
        if output.tracked:
            for source, value in itertools.pairwise(self._path_from(output)):
                if not is_connected(value, source) or value in self._during.reached:
                    return self._cut(value, source)
            return None
        untracked = set(ancestry([output], lambda _, parent: not parent.tracked))
        return next(
            (self._cut(value, source) for value, source in self._paths.ends if value in untracked), None
        )

    def _leaves_among(self, values: list[Value]) -> list[LeafFacts]:
        own = (leaf for value in values if (leaf := self._during.asked.get(value) or value.leaf))
        shards = (leaf for value in values for leaf in _shards_behind(value))
        return list(dict.fromkeys([*own, *shards]))

    def _cut(self, value: Value, source: Value) -> Cut:
        path = self._path_from(value)
        guessed = not self._reentries.guessed.isdisjoint(path)
        return Cut(self._during, source, value, path, self._links, guessed)

    def _path_from(self, value: Value) -> list[Value]:
        path = [value]
        while (onward := self._paths.onward[path[-1]]) is not None:
            path.append(onward)
        return path

    @functools.cached_property
    def _reentries(self) -> Reentries:
        return find_reentries(self._during.escapes, self.values, self._links)

    @functools.cached_property
    def _paths(self) -> _Paths:
        """The cheapest paths from the loss backwards, by Dijkstra's algorithm. Ties go to the newest value."""
        onward: dict[Value, Value | None] = {}
        ends: dict[tuple[Value, Value], int] = {}
        tie_breaker = itertools.count()
        heap: list[tuple[int, int, int, Value, Value | None]] = []
        for value in self._start:
            heapq.heappush(heap, (0, -value.serial, next(tie_breaker), value, None))
        while heap:
            cost, _, _, value, later = heapq.heappop(heap)
            if value in onward:
                continue
            onward[value] = later
            for earlier, step in self._steps_back(value):
                if self._stops_gradient(value, earlier):
                    ends[value, earlier] = cost + step
                heapq.heappush(heap, (cost + step, -earlier.serial, next(tie_breaker), earlier, value))
        return _Paths(sorted(ends, key=ends.__getitem__), onward)

    def _steps_back(self, value: Value) -> Iterator[tuple[Value, int]]:
        """The values that `value` was computed from, each with the cost of that step."""
        cost = 1
        if not value.floating:
            cost += _COST_OF_MASK
        if value.derivative and value.tracked:
            cost += _COST_OF_DERIVATIVE
        for parent in value.parents:
            is_another_cut = value.op in STOPS and not parent.tracked and value.site is not parent.site
            yield parent, cost + _cost_of_age(parent, value) + _COST_OF_ANOTHER_CUT * is_another_cut
        for escape in self.reentries.get(value, ()):
            doubt = _COST_OF_GUESS if escape in self._reentries.guessed else 0
            yield escape, cost + _COST_OF_PYTHON + doubt + _cost_of_age(escape, value)

    def _stops_gradient(self, value: Value, parent: Value) -> bool:
        if not parent.tracked:
            return False
        if is_cut(value, parent):
            return True
        # Both have a graph, and still no gradient may pass from one to the other.
        reached = self._during.reached
        return parent not in reached and (value in reached or not is_connected(value, parent))


def _cost_of_age(earlier: Value, value: Value) -> int:
    return _COST_OF_AGE if earlier.epoch < value.epoch and not earlier.leaf else 0


def first_cut_from(leaves: set[LeafFacts], cuts: Iterable[Cut]) -> Cut | None:
    """The first of the cuts that was observed, not inferred, and has one of the leaves behind it."""
    observed = (cut for cut in cuts if not cut.guessed)
    return next((cut for cut in observed if not leaves.isdisjoint(leaves_behind(cut.source))), None)


def _shards_behind(value: Value) -> list[LeafFacts]:
    """The shards that a sharded module trains in place of the gathered parameters that this op used."""
    own = value.module.leaves if value.module else []
    gathered = {leaf.shape for leaf in parameters_used_by(value) if not leaf.optimizers and leaf not in own}
    # Or it computes with views of one flat parameter, and the registered ones are pieces of that.
    uses_views = not leaves_used_by(value) and any(parent.is_view for parent in value.parents)
    return [leaf for leaf in own if leaf.shape in gathered or (uses_views and leaf.events["rebound"])]
