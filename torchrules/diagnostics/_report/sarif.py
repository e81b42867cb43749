"""The report as SARIF 2.1.0, in the subset that GitHub code scanning reads."""

import json
import os
import re
import sys
from pathlib import Path
from typing import Any
from urllib.parse import quote

from torchrules import __version__
from torchrules.diagnostics._findings import CODES
from torchrules.diagnostics._model import Finding, Location, Report, places_of
from torchrules.diagnostics._report.phrases import remarks
from torchrules.diagnostics._triage import shorten

_LONGEST_DESCRIPTION = 1024


def render(report: Report) -> str:
    # Findings come worst first, so each code keeps its worst level.
    levels = {finding.code: finding.severity for finding in reversed(report.findings)}
    codes = sorted(levels)
    notices = [{"level": "note", "message": _message(f"Not seen: {text}")} for text in report.unseen]
    if report.failure:
        notices.append({"level": "error", "message": _message(report.failure)})
    if report.script_exit:
        failed = f"The script failed with status {report.script_exit}, so the rest of it was not checked."
        notices.append({"level": "error", "message": _message(failed)})
    is_whole = not (report.failure or report.script_exit)
    run = {
        "tool": {
            "driver": {
                "name": "torchrules",
                "semanticVersion": __version__.replace(".dev", "-dev"),
                "rules": [_rule(code, levels[code]) for code in codes],
            }
        },
        "columnKind": "unicodeCodePoints",
        "invocations": [{"executionSuccessful": is_whole, "toolExecutionNotifications": notices}],
        "results": [_result(finding, codes.index(finding.code)) for finding in report.findings],
    }
    log = {"$schema": "https://json.schemastore.org/sarif-2.1.0.json", "version": "2.1.0", "runs": [run]}
    return json.dumps(log, indent=2) + "\n"


def _rule(code: str, level: str) -> dict[str, Any]:
    cause = CODES[code]
    explanation = cause.explanation
    return {
        "id": code,
        "shortDescription": {"text": cause.summary},
        "fullDescription": {"text": explanation.split("\n\n")[0][:_LONGEST_DESCRIPTION]},
        "help": {"text": explanation, "markdown": explanation},
        "defaultConfiguration": {"level": level},
        "properties": {"tags": ["correctness", cause.symptom]},
    }


def _result(finding: Finding, rule_index: int) -> dict[str, Any]:
    # GitHub refuses a whole file in which one result has no location.
    place = next(iter(places_of(finding)), None) or _top_of_script()
    lines = [finding.message, *remarks(finding), *([f"Help: {finding.hint}"] if finding.hint else [])]
    related = dict(enumerate(finding.related, 1))
    links = [_link(number, other) for number, other in related.items()]
    return {
        "ruleId": finding.code,
        "ruleIndex": rule_index,
        "level": finding.severity,
        "message": {"text": "\n".join([*map(_without_links, lines), *links])},
        "locations": [_location(place)],
        "relatedLocations": [{"id": number, **_location(other)} for number, other in related.items()],
        "properties": {"symptom": finding.symptom, "subjects": finding.subjects, "ranks": finding.ranks},
    }


def _message(text: str) -> dict[str, str]:
    return {"text": _without_links(text)}


def _without_links(text: str) -> str:
    """The text with `](` broken up, since `layers[0](x)` would be read as a link."""
    return text.replace("](", "]\u200b(")


def _link(number: int, place: Location) -> str:
    """A link to a related location. GitHub shows one only where the message links to it."""
    label = re.sub(r"[][\\]", r"\\\g<0>", place.note or f"{place.file}:{place.line}")
    return f"Related: [{label}]({number})"


def _location(place: Location) -> dict[str, Any]:
    line = max(place.line, 1)
    # GitHub asks for all four, so a place without columns is its whole line.
    region = {
        "startLine": line,
        "startColumn": place.column or 1,
        "endLine": place.end_line or line,
        "endColumn": place.end_column or max(len(place.source or "") + 1, place.column or 1),
    }
    path = Path(place.file)
    artifact = (
        {"uri": path.as_uri()}
        if path.is_absolute()
        else {"uri": quote(os.fsencode(path.as_posix())), "uriBaseId": "%SRCROOT%"}
    )
    physical = {"artifactLocation": artifact, "region": region}
    return {"physicalLocation": physical, **({"message": _message(place.note)} if place.note else {})}


def _top_of_script() -> Location:
    return shorten(Location(getattr(sys.modules["__main__"], "__file__", "."), 1), Path.cwd())
