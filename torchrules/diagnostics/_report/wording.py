"""Phrases that several formats share."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import groupby

from torchrules.diagnostics._model import Finding, Location, Report
from torchrules.diagnostics._triage import SEVERITIES

#: Control characters, direction overrides and lone surrogates, which a terminal would obey or choke on.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str, encoding: str = "utf-8") -> str:
    shown = _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)
    return shown.encode(encoding, "backslashreplace").decode(encoding)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith('s') else 's'}"


def name_some(names: Sequence[str], most: int = 4) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def name_ranks(ranks: Iterable[int]) -> str:
    """`rank 3`, or `ranks 0-5, 7`."""
    ordered = sorted(ranks)
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(ordered), lambda at: at[1] - at[0])]
    parts = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs]
    return f"rank{'s' * (len(ordered) > 1)} {', '.join(parts)}"


def remarks(finding: Finding) -> list[str]:
    """What is said under a finding's source, before its help."""
    lines = list(finding.evidence)
    if not all(subject in finding.message for subject in finding.subjects):
        lines.insert(0, f"affects {name_some(finding.subjects)}")
    if finding.ranks:
        lines.append(f"on {name_ranks(finding.ranks)}")
    return lines


def verdict(report: Report) -> str:
    tally = Counter(finding.severity for finding in report.findings)
    found = [counted(tally[severity], severity) for severity in SEVERITIES if tally[severity]]
    if not tally["error"] and not tally["warning"]:
        found.insert(0, "no errors or warnings")
    clauses = [f"{', '.join(found)} in {counted(report.backward_passes, 'backward pass')}"]
    if report.script_exit is None:
        clauses.append("stopped by --max-steps")
    elif report.script_exit:
        clauses.append(f"the script failed with status {report.script_exit}")
    if report.failure:
        clauses.append("the report is incomplete")
    return "; ".join(clauses)


def show_count(count: int | None) -> str:
    return "?" if count is None else f"{count:,}"


def split_line(place: Location) -> tuple[str, str, str]:
    """The source line before, inside and after the span."""
    source = (place.source or "").rstrip()
    start = place.column - 1 if place.column else len(source) - len(source.lstrip())
    ends_here = place.end_column is not None and place.end_line in (None, place.line)
    end = max(start, (place.end_column or 0) - 1) if ends_here else len(source)
    return source[:start], source[start:end], source[end:]
