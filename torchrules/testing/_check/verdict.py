"""What a check found, and how that reads."""

import inspect
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Failure:
    mode: str
    cause: str = ""
    #: What the expected value comes from.
    against: str = ""
    subject: str = "-"
    element: str = "-"
    expected: complex | None = None
    actual: complex | None = None


class Refusal(Exception):
    """A mode that the rule rightly does not support."""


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
        return "\n".join(lines + self.remarks())

    def remarks(self) -> list[str]:
        refusals = [f"  refused in {mode}: {reason}" for mode, reason in self.refused.items()]
        return refusals + [f"  note: {note}" for note in self.notes]


_MOST_ROWS = 6


def describe(verdict: Verdict, failures: list[Failure], derivative: Any) -> str:
    modes = list(dict.fromkeys(failure.mode for failure in failures))
    lines = [f"{verdict.rule} failed its check in {', '.join(modes)}.", *_location(derivative)]
    shown = failures[:_MOST_ROWS]
    rows = [
        (f.mode, f.subject, f.element, _number(f.expected), _number(f.actual), f.against)
        for f in shown
        if f.expected is not None
    ]
    if rows:
        rows.insert(0, ("mode", "input", "worst element", "expected", "actual", "expected from"))
        widths = [max(map(len, column)) for column in zip(*rows)]
        lines += ["", *("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)]
    causes: dict[tuple[str, str], list[str]] = {}
    for f in shown:
        if f.cause:
            label = "problem" if f.expected is None else "likely cause"
            causes.setdefault((label, f.cause), []).append(
                f.mode if f.subject == "-" else f"{f.mode}, {f.subject}"
            )
    lines += ["", *(f"  {label} ({'; '.join(places)}): {cause}" for (label, cause), places in causes.items())]
    if verdict.passed:
        lines.append(f"  passed in {', '.join(verdict.passed)}")
    return "\n".join(lines).rstrip()


def _location(function: Any) -> list[str]:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return [f"  --> {code.co_filename}:{code.co_firstlineno}, in {code.co_name}"] if code else []


def _number(value: complex | None) -> str:
    return f"{value:.6g}"
