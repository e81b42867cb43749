"""What `check` returns, and the message with which it fails."""

import inspect
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

UNSAID = "-"
#: Shown in place of an element, where only a sum over all of them was compared.
ALONG_DIRECTION = "a random direction"
_MOST_ROWS = 6


@dataclass
class Failure:
    cause: str = ""
    _: KW_ONLY
    #: Left empty by the check of a mode, and filled in by its caller.
    mode: str = ""
    #: What the expected value comes from.
    against: str = ""
    #: The input or output at fault, and where in it.
    subject: str = UNSAID
    element: str = UNSAID
    expected: complex | None = None
    actual: complex | None = None


class Refusal(Exception):
    """Raised for a mode that the rule rightly does not support."""


@dataclass
class Verdict:
    """What `check` returns. Print it to see the modes."""

    rule: str
    passed: list[str] = field(default_factory=list)
    #: The modes that were not checked, each with the reason.
    refused: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        lines = [f"{self.rule} passed in {', '.join(self.passed) or 'no mode'}."]
        lines += [f"  refused in {mode}: {reason}" for mode, reason in self.refused.items()]
        lines += [f"  note: {note}" for note in self.notes]
        return "\n".join(lines)


def failure_message(verdict: Verdict, failures: list[Failure], derivative: Any) -> str:
    modes = dict.fromkeys(failure.mode for failure in failures)
    lines = [f"{verdict.rule} failed its check in {', '.join(modes)}.", *_location(derivative)]
    if table := _table(failures[:_MOST_ROWS]):
        lines += ["", *table]
    lines += ["", *_causes(failures[:_MOST_ROWS])]
    if verdict.passed:
        lines.append(f"  passed in {', '.join(verdict.passed)}")
    return "\n".join(lines).rstrip()


def _location(function: Any) -> list[str]:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return [f"  --> {code.co_filename}:{code.co_firstlineno}, in {code.co_name}"] if code else []


def _table(failures: list[Failure]) -> list[str]:
    rows = [
        (each.mode, each.subject, each.element, f"{each.expected:.6g}", f"{each.actual:.6g}", each.against)
        for each in failures
        if each.expected is not None
    ]
    if not rows:
        return []
    rows.insert(0, ("mode", "input", "worst element", "expected", "actual", "expected from"))
    widths = [max(map(len, column)) for column in zip(*rows)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _causes(failures: list[Failure]) -> list[str]:
    """A line for each distinct cause, with the modes and inputs that showed it."""
    places: dict[tuple[str, str], list[str]] = {}
    for failure in failures:
        if failure.cause:
            label = "problem" if failure.expected is None else "likely cause"
            place = failure.mode if failure.subject == UNSAID else f"{failure.mode}, {failure.subject}"
            places.setdefault((label, failure.cause), []).append(place)
    return [f"  {label} ({'; '.join(where)}): {cause}" for (label, cause), where in places.items()]
