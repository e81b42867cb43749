"""What every cause is made of."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from torchrules.diagnostics._findings._analysis.blame import Blame
from torchrules.diagnostics._findings._analysis.case import Case
from torchrules.diagnostics._findings._analysis.cut import Cut
from torchrules.diagnostics._findings._source.locations import line_of
from torchrules.diagnostics._model import Finding, Location, Severity, Symptom

_MOST_RELATED = 3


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
        excuse: str | None = None,
    ) -> Finding:
        """An `excuse` says why it may be deliberate, and makes it a note. Any `None` in a list is left out."""
        by_line = {line_of(location): location}
        for place in related:
            by_line.setdefault(line_of(place), place)
        others = [place for place in by_line.values() if place and place is not location]
        return Finding(
            self.code,
            self.symptom,
            "note" if excuse else severity,
            list(subjects),
            message,
            hint,
            location,
            others[:_MOST_RELATED],
            [remark for remark in (*evidence, excuse) if remark],
        )
