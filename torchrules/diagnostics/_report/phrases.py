"""The phrases and quotations that several formats share, and how a user's text is made safe to show."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby

from torchrules.diagnostics._model import (
    SEVERITIES,
    Finding,
    Location,
    LossTerm,
    Report,
    Untrained,
    alarms,
    counted,
)

#: How many names are listed before the rest are only counted.
MOST_NAMES = 4
_LONGEST_TERM = 32
#: Control characters, direction overrides and lone surrogates, which a terminal would obey or choke on.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def name_some(names: Sequence[str]) -> str:
    shown, rest = ", ".join(names[:MOST_NAMES]), len(names) - MOST_NAMES
    return f"{shown} and {rest:,} more" if rest > 0 else shown


def name_ranks(ranks: Iterable[int]) -> str:
    """The ranks as `rank 3`, or as `ranks 0-5, 7`."""
    ordered = sorted(ranks)
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(ordered), lambda at: at[1] - at[0])]
    parts = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs]
    return f"rank{'s' * (len(ordered) > 1)} {', '.join(parts)}"


def remarks(finding: Finding) -> list[str]:
    """The lines that are shown under a finding's source, before its help."""
    lines = list(finding.evidence)
    if not all(subject in finding.message for subject in finding.subjects):
        lines.insert(0, f"affects {name_some(finding.subjects)}")
    if finding.ranks:
        lines.append(f"on {name_ranks(finding.ranks)}")
    return lines


def verdict(report: Report) -> str:
    """The report's last line."""
    tally = Counter(finding.severity for finding in report.findings)
    found = [counted(tally[severity], severity) for severity in SEVERITIES if tally[severity]]
    passes = counted(report.backward_passes, "backward pass")
    if alarms(report.findings):
        clauses = [f"{', '.join(found)} in {passes}"]
        clauses += [f"the script failed with status {report.script_exit}"] if report.script_exit else []
    elif report.script_exit:
        lead = f"the script failed with status {report.script_exit} after {passes}"
        clauses = [lead, "the doctor did not find out why", *found]
    else:
        clauses = [f"{', '.join(['no errors or warnings', *found])} in {passes}"]
    if report.unseen:
        clauses.append(f"{counted(len(report.unseen), 'thing')} not checked")
    if report.script_exit is None:
        clauses.append("stopped by --max-steps")
    if report.failure:
        clauses.append("the report is incomplete")
    return "; ".join(clauses)


def outcome(report: Report) -> str:
    """What colours the verdict: "error", "warning", "incomplete", or "clean" if everything was checked."""
    if found := alarms(report.findings):
        return found[0].severity
    return "incomplete" if report.failure or report.script_exit or report.unseen else "clean"


def show_count(count: int | None) -> str:
    return "?" if count is None else f"{count:,}"


def name_place(place: Location | None, beside: Location | None = None) -> str:
    """The place as `train.py:12`, or as `line 12` beside another place in that file."""
    if place is None:
        return "an unknown line"
    return f"line {place.line}" if beside and beside.file == place.file else f"{place.file}:{place.line}"


def why_untrained(cell: Untrained, beside: Location | None) -> str:
    reason = {"cleared": "cleared before its step", "unused": "not used"}.get(cell.reason, cell.reason)
    return f"{reason} at {name_place(cell.location, beside)}" if cell.location else reason


def split_line(place: Location) -> tuple[str, str, str]:
    """The source line before, inside and after the span."""
    source = (place.source or "").rstrip()
    start = place.column - 1 if place.column else len(source) - len(source.lstrip())
    end = len(source)
    if place.end_column is not None and place.end_line in (None, place.line):
        end = max(start, place.end_column - 1)
    return source[:start], source[start:end], source[end:]


def quote_term(term: LossTerm) -> str:
    """The term's expression. Where it is long, its middle is left out."""
    text = split_line(term.location)[1] if term.location else ""
    return text if len(text) <= _LONGEST_TERM else f"{text[: _LONGEST_TERM - 13]}...{text[-10:]}"


def printable(text: str, encoding: str = "utf-8") -> str:
    """The text with escapes for whatever could drive a terminal or cannot be encoded."""
    shown = _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)
    return shown.encode(encoding, "backslashreplace").decode(encoding)


@dataclass(frozen=True)
class Screen:
    """The width, colour and encoding of what the text report is shown on."""

    width: int = 100
    colour: bool = False
    encoding: str = "utf-8"
