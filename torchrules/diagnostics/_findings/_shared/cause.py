"""What every cause is made of."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from torchrules.diagnostics._model import Finding, Location, Severity, Symptom

if TYPE_CHECKING:
    from torchrules.diagnostics._findings._shared.case import Case
    from torchrules.diagnostics._findings._shared.history import Cut

MOST_RELATED = 3


@dataclass
class Blame:
    """A cause's account of one cut in the graph."""

    location: Location | None
    hint: str
    related: list[Location | None] = field(default_factory=list)
    #: Why it may be deliberate, which makes the finding a note.
    excuse: str | None = None
    #: In place of "... gets no gradient".
    message: str | None = None


@dataclass(frozen=True)
class Cause:
    code: str
    symptom: Symptom
    #: One line.
    summary: str
    #: Short Markdown.
    explanation: str
    #: Looks through a whole run.
    check: Callable[[Case], Iterable[Finding]] | None = None
    #: Recognises one kind of cut, behind which something was seen to get no gradient.
    blame: Callable[[Cut], Blame | None] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "explanation", inspect.cleandoc(self.explanation))

    def finding(
        self,
        subjects: Iterable[str],
        message: str,
        hint: str,
        location: Location | None,
        *related: Location | None,
        severity: Severity = "error",
        evidence: Iterable[str | None] = (),
    ) -> Finding:
        shown: dict[tuple[str, int], Location] = {}
        for place in related:
            if place is not None and not (
                location and (place.file, place.line) == (location.file, location.line)
            ):
                shown.setdefault((place.file, place.line), place)
        others, remarks = list(shown.values())[:MOST_RELATED], list(filter(None, evidence))
        return Finding(
            self.code, self.symptom, severity, list(subjects), message, hint, location, others, remarks
        )
