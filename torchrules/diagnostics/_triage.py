"""Prepares what a session found for the user: drops silenced findings, orders the rest and shortens paths."""

import copy
import os
import re
import tokenize
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from torchrules.diagnostics._model import Finding, Location, Report, by_severity, parts_of
from torchrules.diagnostics._settings import UsageError, known_codes
from torchrules.diagnostics._sources import lines_of

_DIRECTIVE = re.compile(r"#\s*torchrules\s*:\s*ignore\s*\[([^\]]*)\]")


def triage(report: Report, ignore: Collection[str], root: Path) -> Report:
    graph = report.graph
    if graph is not None:
        edges = [replace(edge, cut=edge.cut and shorten(edge.cut, root)) for edge in graph.edges]
        graph = replace(graph, edges=edges)
    terms = copy.deepcopy(report.terms)
    for loss in terms:
        for each in parts_of(loss):
            each.location = each.location and shorten(each.location, root)
    return replace(report, findings=triage_findings(report.findings, ignore, root), graph=graph, terms=terms)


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
        kept.append(shorten_finding(replace(finding, evidence=evidence), root))
    return by_severity(kept)


def shorten_finding(finding: Finding, root: Path) -> Finding:
    related = [shorten(place, root) for place in finding.related]
    return replace(finding, location=finding.location and shorten(finding.location, root), related=related)


def shorten(location: Location, root: Path) -> Location:
    if os.path.isabs(location.file):
        for resolve in (os.path.normpath, os.path.realpath):
            path, base = Path(resolve(location.file)), resolve(root)
            if path.is_relative_to(base):
                return replace(location, file=path.relative_to(base).as_posix())
    return location


def _codes_in_comments(location: Location) -> list[str]:
    """The codes that comments silence, on a line of the expression or at the end of its statement."""
    lines = lines_of(location.file)
    first, last = location.line, location.end_line or location.line
    if not lines:
        lines, first, last = [location.source or ""], 1, 1
    if not _DIRECTIVE.search("".join(lines[first - 1 :])):
        return []
    comments, wanted = {}, set(range(first, last + 1))
    # Only the tokenizer can tell a comment from the same words in a string.
    with suppress(tokenize.TokenError, SyntaxError):
        for token in tokenize.generate_tokens(iter(lines).__next__):
            line = token.start[0]
            if token.type == tokenize.COMMENT:
                comments[line] = token.string
            elif token.type == tokenize.NEWLINE and line >= first:
                wanted.add(line)
                break
    text = "\n".join(comment for line, comment in comments.items() if line in wanted)
    return [code.strip() for codes in _DIRECTIVE.findall(text) for code in codes.split(",")]
