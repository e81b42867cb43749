"""A log that keeps a summary of each kind of event, so that its size does not grow with the run."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any, TypeVar

from torchrules.diagnostics._record.stacks import Site

Kind = TypeVar("Kind")
_clock = itertools.count(1)


@dataclass(eq=False, slots=True)
class Events:
    """A summary of every event of one kind in a `Log`. It is false if there was none."""

    times: int = 0
    #: How many of the log's newest events in a row are of this kind, and the longest such row that has ended.
    streak: int = 0
    longest: int = 0
    #: The backward pass of the first event of the latest row.
    since: int = 0
    #: The latest of them: its backward pass, its place among all events, its line, and what else is known.
    last: int = 0
    order: int = 0
    site: Site | None = None
    detail: Any = None

    def __bool__(self) -> bool:
        return self.times > 0


_NEVER = Events()


class Log(dict[Kind, Events]):
    """Events by kind. A kind that never happened gives empty `Events`."""

    __slots__ = ()

    def __missing__(self, kind: Kind) -> Events:
        return _NEVER

    def add(self, kind: Kind, at: int = 0, site: Site | None = None, detail: Any = None) -> None:
        """Record an event of backward pass `at`. Without a detail of its own, it keeps that of its streak."""
        own = self.get(kind) or self.setdefault(kind, Events())
        if not own.streak:
            own.detail, own.since = None, at
            for other in list(self.values()):
                other.longest, other.streak = max(other.longest, other.streak), 0
        own.times, own.streak, own.last, own.order = own.times + 1, own.streak + 1, at, next(_clock)
        own.site, own.detail = site, own.detail if detail is None else detail

    @property
    def times(self) -> int:
        return sum(events.times for events in self.values())

    @property
    def last(self) -> int:
        return max((events.last for events in self.values()), default=0)
