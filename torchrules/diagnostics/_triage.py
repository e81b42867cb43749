"""From what a session found to what the user is shown: silenced, ordered, with short paths."""

import linecache
import os
import re
import tokenize
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import get_args

from torchrules.diagnostics._model import Finding, Location, Report, Severity
from torchrules.diagnostics._settings import UsageError, known_codes

SEVERITIES: tuple[Severity, ...] = get_args(Severity)
_DIRECTIVE = re.compile(r"#\s*torchrules\s*:\s*ignore\s*\[([^\]]*)\]")


def triage(report: Report, ignore: Collection[str], root: Path) -> Report:
    graph = report.graph
    if graph is not None:
        edges = [replace(edge, cut=edge.cut and _shorten(edge.cut, root)) for edge in graph.edges]
        graph = replace(graph, edges=edges)
    return replace(report, findings=triage_findings(report.findings, ignore, root), graph=graph)


def triage_findings(findings: Iterable[Finding], ignore: Collection[str], root: Path) -> list[Finding]:
    kept = []
    for finding in findings:
        silenced = _codes_in_comments(finding.location) if finding.location else []
        if finding.code in ignore or finding.code in silenced:
            continue
        evidence = list(finding.evidence)
        try:
            known_codes(silenced, "the ignore comment on this line")
        except UsageError as typo:
            evidence.append(str(typo))
        location = finding.location and _shorten(finding.location, root)
        related = [_shorten(place, root) for place in finding.related]
        kept.append(replace(finding, location=location, related=related, evidence=evidence))
    return by_severity(kept)


def by_severity(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: SEVERITIES.index(finding.severity))


def alarms(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.severity != "note"]


def _codes_in_comments(location: Location) -> list[str]:
    """The codes that comments silence, on any line of the expression."""
    lines = linecache.getlines(location.file)
    first, last = location.line, location.end_line or location.line
    if not lines:
        lines, first, last = [location.source or ""], 1, 1
    if not _DIRECTIVE.search("".join(lines[first - 1 : last])):
        return []
    comments = []
    # Only the tokenizer can tell a comment from the same words in a string.
    with suppress(tokenize.TokenError, SyntaxError):
        for token in tokenize.generate_tokens(iter(lines).__next__):
            if token.start[0] > last:
                break
            if token.type == tokenize.COMMENT and token.start[0] >= first:
                comments.append(token.string)
    return [code.strip() for codes in _DIRECTIVE.findall("\n".join(comments)) for code in codes.split(",")]


def _shorten(location: Location, root: Path) -> Location:
    if os.path.isabs(location.file):
        for resolve in (os.path.normpath, os.path.realpath):
            path, base = Path(resolve(location.file)), resolve(root)
            if path.is_relative_to(base):
                return replace(location, file=path.relative_to(base).as_posix())
    return location
