"""Finds where values that left for Python or NumPy came back into torch. No op shows that."""

import bisect
from dataclasses import dataclass, field

from torchrules.diagnostics._findings._analysis.ancestry import ancestry, by_age
from torchrules.diagnostics._findings._source.flow import Flow
from torchrules.diagnostics._findings._source.syntax import expression_at
from torchrules.diagnostics._model import Location
from torchrules.diagnostics._record.facts import Site, Stack, Value, user_sites

#: How many later ops are searched for the return of each value.
_MOST_ENTRIES = 1000


class Links:
    """Answers from the source whether an escaped value is an operand of a later op, and remembers."""

    def __init__(self) -> None:
        self._flows: dict[tuple[Site | None, frozenset[str]], Flow] = {}
        self._answers: dict[tuple[Site, Stack], bool] = {}

    def connects(self, escape: Value, entry: Value, *, surely: bool = False) -> bool:
        """Whether the source takes the value to the op: `surely` to its own expression, or else to one around it."""
        if escape.site is None or escape.serial > entry.serial:
            return False
        library = escape.site.inside.code.co_filename if escape.site.inside else escape.site.code.co_filename
        leaving, entering = (
            [site for site in stack if site.whose == "user" or site.code.co_filename == library]
            for stack in (escape.stack, entry.stack)
        )
        # A tensor made from an array is first seen where it is used, which may be some calls further in.
        candidates = tuple(entering if entry.foreign == "data" and not surely else entering[:1])
        if surely and next((site for site in entry.stack if site.whose != "torch"), None) not in candidates:
            return False
        key = escape.site, candidates
        if key not in self._answers:
            flow = self._flow(escape, leaving, entering)
            self._answers[key] = any(flow.reaches(site) for site in candidates if site not in leaving[1:])
        return self._answers[key]

    def _flow(self, escape: Value, leaving: list[Site], entering: list[Site]) -> Flow:
        files = frozenset(site.code.co_filename for site in (*leaving, *entering))
        if (escape.site, files) not in self._flows:
            # What a library does with the value is not all read, so its result may hold it too.
            sources = map(expression_at, [*leaving[:1], *user_sites(escape.stack)[:1]])
            self._flows[escape.site, files] = Flow(sources, leaving, files)
        return self._flows[escape.site, files]

    def conversion(self, escape: Value) -> Location | None:
        """A call such as `torch.from_numpy` that takes the value back."""
        flows = (flow for (site, _), flow in self._flows.items() if site is escape.site)
        return next((flow.conversion for flow in flows if flow.conversion), None)


@dataclass
class Returns:
    #: For each op, the values that had left for Python and are first used again there.
    by_entry: dict[Value, list[Value]] = field(default_factory=dict)
    #: Those whose way back is not in the source, and was inferred from the order of events.
    guessed: set[Value] = field(default_factory=set)


def find_returns(escapes: list[Value], known: list[Value], links: Links) -> Returns:
    """Which escapes come back into the `known` values. What lies behind one that does may take in others."""
    returns, waiting = Returns(), escapes
    for guessing in (False, True):
        while waiting and (found := _entries_for(waiting, known, links, guessing)):
            for escape, entry in found.items():
                returns.by_entry.setdefault(entry, []).append(escape)
            if guessing:
                returns.guessed.update(found)
            waiting = [escape for escape in waiting if escape not in found]
            known = ancestry([*known, *found])
    return returns


def _entries_for(
    escapes: list[Value], known: list[Value], links: Links, guessing: bool
) -> dict[Value, Value]:
    entries = sorted((value for value in known if value.foreign), key=by_age)
    is_entry = _could_take_array if guessing else links.connects
    found = {}
    for escape in escapes:
        first = bisect.bisect(entries, escape.serial, key=by_age)
        later = entries[first : first + _MOST_ENTRIES]
        if entry := next((each for each in later if is_entry(escape, each)), None):
            found[escape] = entry
    return found


def _could_take_array(escape: Value, entry: Value) -> bool:
    return not escape.scalar and entry.foreign == "data" and entry.epoch == escape.epoch
