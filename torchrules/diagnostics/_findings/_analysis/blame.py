"""A cause's account of one fault, before it is worded as a finding."""

from dataclasses import dataclass, field

from torchrules.diagnostics._model import Location


@dataclass
class Blame:
    location: Location | None
    hint: str
    related: list[Location | None] = field(default_factory=list)
    #: What is wrong, where the symptom alone does not say it.
    message: str | None = None
    #: Why it may be deliberate, which makes the finding a note.
    excuse: str | None = None
    #: The line is also a way to freeze parameters, so a finding about those offers the better way.
    may_freeze: bool = False
