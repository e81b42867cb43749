"""How values came to be in the loss of one backward pass, and where they lost their graph on the way."""

from __future__ import annotations

import bisect
import functools
import heapq
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from torchrules.diagnostics._findings._shared.flow import Flow
from torchrules.diagnostics._findings._shared.source import expression_at
from torchrules.diagnostics._model import Location
from torchrules.diagnostics._record.facts import Leaf, Pass, Site, Value, user_sites

#: Of several cuts, the likeliest culprit is the one whose value goes most directly into the loss.
_COST_OF_MASK = 8
_COST_OF_AGE = 20
_COST_OF_PYTHON = 4
_COST_OF_GUESS = 200
_COST_OF_DERIVATIVE = 1000
#: How many later ops are searched for the return of a value that left for Python.
_MOST_ENTRIES = 1000
_MOST_ALIKE = 500


def ancestry(
    values: Iterable[Value], follow: Callable[[Value, Value], bool] = lambda *_: True
) -> list[Value]:
    """The values and all they came from, nearest first, along the edges that `follow(value, parent)` allows."""
    found = list(dict.fromkeys(values))
    seen = set(found)
    for value in found:
        for parent in value.parents:
            if parent not in seen and follow(value, parent):
                seen.add(parent)
                found.append(parent)
    return found


def is_connected(value: Value, parent: Value) -> bool:
    """Whether a gradient for `value` would go on to `parent`."""
    if value.call is not None and parent in value.call.refused:
        return False
    return value.tracked and parent.tracked and value.leaf is None


def leaves_behind(*values: Value) -> list[Leaf]:
    return [each.leaf for each in ancestry(values, is_connected) if each.leaf is not None]


def _stood_in_for(value: Value) -> list[Leaf]:
    """A sharded module computes with gathered parameters, and registers and trains their shards."""
    used = [parent.leaf for parent in value.parents if parent.leaf and parent.leaf.is_parameter]
    own = value.module.leaves if value.module else []
    return [
        leaf
        for leaf in own
        if any(not each.optimizers and each not in own and each.shape == leaf.shape for each in used)
    ]


@dataclass(eq=False)
class Cut:
    """`source` had a graph, and `value`, which was computed from it, does not lead back to it."""

    during: Pass
    source: Value
    value: Value
    #: From `value` to the loss.
    path: list[Value]
    links: Links
    #: What lost its gradient here, nearest first, and the leaves among that.
    behind: list[Value] = field(default_factory=list)
    leaves: list[Leaf] = field(default_factory=list)
    #: The way back from Python was not found in the source, only inferred from the order of events.
    guessed: bool = False

    @property
    def site(self) -> Site | None:
        return self.value.site

    @property
    def is_stored(self) -> bool:
        """Whether it was made before this line's last backward pass, and has been kept since."""
        return self.value.epoch < min(self.during.previous, self.path[-1].epoch)

    def lost_stretch(self) -> list[Value]:
        """The path, as far as the first value that has a graph again."""
        end = next((index for index, each in enumerate(self.path) if each.tracked), len(self.path) - 1)
        return self.path[: end + 1]

    def inside(self, *function_names: str) -> bool:
        """Whether the cut was made in a library function of such a name, which the user called."""
        for site in self.value.stack:
            if site.whose == "user":
                break
            if site.code.co_name in function_names:
                return True
        return False


class Links:
    """Which values that left for Python come back as an operand of which op."""

    def __init__(self) -> None:
        self._flows: dict[tuple[Site, frozenset[str]], Flow] = {}
        self._answers: dict[object, bool] = {}

    def conversion(self, escape: Value) -> Location | None:
        """A call such as `torch.from_numpy` that takes the value back. No mode sees those."""
        flows = (flow for (site, _), flow in self._flows.items() if site is escape.site)
        return next(filter(None, (flow.conversion for flow in flows)), None)

    def connects(self, escape: Value, entry: Value) -> bool:
        leaving, entering = user_sites(escape.stack), user_sites(entry.stack)
        if not leaving or not entering or escape.serial > entry.serial:
            return False
        # A tensor made from an array is first seen where it is used, which may be some calls further in.
        candidates = tuple(entering if entry.foreign == "data" else entering[:1])
        key = leaving[0], candidates
        if key not in self._answers:
            files = frozenset(site.code.co_filename for site in (*leaving, *entering))
            flow = self._flows.get((leaving[0], files)) or Flow(expression_at(leaving[0]), leaving, files)
            self._flows[leaving[0], files] = flow
            shared = set(leaving[1:])
            self._answers[key] = any(flow.reaches(site) for site in candidates if site not in shared)
        return self._answers[key]


class History:
    def __init__(self, during: Pass, links: Links, start: Iterable[Value] | None = None) -> None:
        self.during = during
        self._links = links
        self._start = list(during.roots if start is None else start)
        #: Each value's next step on its cheapest way to the loss.
        self._onward: dict[Value, Value | None] = {}
        self._guessed: set[Value] = set()

    @functools.cached_property
    def values(self) -> list[Value]:
        """What went into the loss through torch's ops alone."""
        return ancestry(self._start)

    @functools.cached_property
    def _edges(self) -> list[tuple[Value, Value]]:
        """Every (value, parent) where the graph ends, likeliest culprit first."""
        reached = self.during.reached
        found: list[tuple[int, int, Value, Value]] = []
        heap: list[tuple[int, int, int, Value, Value | None]] = [
            (0, -v.serial, 0, v, None) for v in self._start
        ]
        pushed = 0
        while heap:
            cost, _, _, value, onward = heapq.heappop(heap)
            if value in self._onward:
                continue
            self._onward[value] = onward
            cost += (
                1
                + _COST_OF_MASK * (not value.floating)
                + _COST_OF_DERIVATIVE * bool(value.derivative and value.tracked)
            )
            steps = [
                (parent, _COST_OF_AGE * (parent.epoch < value.epoch and not parent.leaf))
                for parent in value.parents
            ]
            for parent, extra in steps:
                in_graph = value.tracked and value.leaf is None
                lost = parent not in reached and (value in reached or not is_connected(value, parent))
                if parent.tracked and (lost or not in_graph):
                    found.append((cost + extra, len(found), value, parent))
            for escape in self.returns.get(value, ()):
                doubt = _COST_OF_GUESS * (escape in self._guessed) + _COST_OF_AGE * (
                    escape.epoch < value.epoch
                )
                steps.append((escape, _COST_OF_PYTHON + doubt))
            for earlier, extra in steps:
                pushed += 1
                heapq.heappush(heap, (cost + extra, -earlier.serial, pushed, earlier, value))
        return [(value, parent) for _, _, value, parent in sorted(found)]

    @functools.cached_property
    def returns(self) -> dict[Value, list[Value]]:
        """For each op, the values that had left for Python and are first used again there."""
        returns: dict[Value, list[Value]] = {}
        waiting, known = list(self.during.escapes), self.values
        for guessing in (False, True):
            while waiting:
                entries = sorted((value for value in known if value.foreign), key=lambda value: value.serial)
                pairs = [(escape, self._entry_for(escape, entries, guessing)) for escape in waiting]
                returned = [escape for escape, entry in pairs if entry]
                if not returned:
                    break
                for escape, entry in pairs:
                    if entry is not None:
                        returns.setdefault(entry, []).append(escape)
                self._guessed.update(returned if guessing else ())
                waiting, known = (
                    [escape for escape, entry in pairs if not entry],
                    ancestry([*known, *returned]),
                )
        return returns

    def _entry_for(self, escape: Value, entries: list[Value], guessing: bool) -> Value | None:
        first = bisect.bisect(entries, escape.serial, key=lambda value: value.serial)
        later = entries[first : first + _MOST_ENTRIES]
        if guessing:
            arrays = (each for each in later if each.foreign == "data" and each.epoch == escape.epoch)
            return None if escape.scalar else next(arrays, None)
        return next((entry for entry in later if self._links.connects(escape, entry)), None)

    def all_cuts(self) -> Iterator[Cut]:
        """Without what lies behind them."""
        for value, source in self._edges:
            yield self._cut(value, source)

    def likeliest_cuts(self) -> list[Cut]:
        """The likeliest, and the others that were made at its place."""
        edges = self._edges
        same = (edge for edge in edges if edge[0].site is edges[0][0].site)
        return [self._cut(*edge) for edge in itertools.islice(same, _MOST_ALIKE)]

    def _cut(self, value: Value, source: Value) -> Cut:
        path = [value]
        while (onward := self._onward[path[-1]]) is not None:
            path.append(onward)
        return Cut(self.during, source, value, path, self._links, guessed=not self._guessed.isdisjoint(path))

    def cuts_starving(self, wanted: set[Leaf]) -> list[Cut]:
        """For each of these leaves, the cut most to blame for its having no gradient."""
        cuts, taken = [], set(self.during.reached)
        for value, source in self._edges:
            if source in taken:
                continue
            behind = ancestry(
                [source], lambda each, parent: parent not in taken and is_connected(each, parent)
            )
            taken.update(behind)
            subjects = dict.fromkeys(self.during.asked.get(each) or each.leaf for each in behind)
            subjects.update(dict.fromkeys(leaf for each in behind for leaf in _stood_in_for(each)))
            leaves = [leaf for leaf in subjects if leaf is not None and leaf in wanted]
            if leaves:
                cut = self._cut(value, source)
                cut.behind, cut.leaves = behind, leaves
                cuts.append(cut)
                wanted = wanted - set(leaves)
        return cuts

    def cut_around(self, output: Value) -> Cut | None:
        """Why autograd does not get to this value, although it went into the loss."""
        edges = self._edges
        if output not in self._onward:
            return None
        if output.tracked:
            previous = output
            while (value := self._onward[previous]) is not None:
                if not is_connected(value, previous) or value in self.during.reached:
                    return self._cut(value, previous)
                previous = value
            return None
        untracked = set(ancestry([output], lambda _, parent: not parent.tracked))
        return next((self._cut(value, source) for value, source in edges if value in untracked), None)
