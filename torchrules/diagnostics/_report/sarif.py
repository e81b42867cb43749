"""The report as SARIF 2.1.0, in the subset that GitHub code scanning reads."""

import json
import os
import sys
from pathlib import Path
from typing import Any
from urllib.parse import quote

from torchrules import __version__
from torchrules.diagnostics._findings import CODES
from torchrules.diagnostics._model import Finding, Location, Report
from torchrules.diagnostics._report.wording import remarks
from torchrules.diagnostics._triage import shorten


def render(report: Report) -> str:
    # Findings come worst first, so each code keeps its worst level.
    levels = {finding.code: finding.severity for finding in reversed(report.findings)}
    codes = sorted(levels)
    notices = [{"level": "note", "message": _message(f"Not seen: {text}")} for text in report.unseen]
    if report.failure:
        notices.append({"level": "error", "message": _message(report.failure)})
    run = {
        "tool": {
            "driver": {
                "name": "torchrules",
                "semanticVersion": __version__,
                "rules": [_rule(code, levels[code]) for code in codes],
            }
        },
        "columnKind": "unicodeCodePoints",
        "invocations": [{"executionSuccessful": not report.failure, "toolExecutionNotifications": notices}],
        "results": [_result(finding, codes.index(finding.code)) for finding in report.findings],
    }
    log = {"$schema": "https://json.schemastore.org/sarif-2.1.0.json", "version": "2.1.0", "runs": [run]}
    return json.dumps(log, indent=2) + "\n"


def _rule(code: str, level: str) -> dict[str, Any]:
    cause = CODES[code]
    explanation = cause.explanation.strip()
    return {
        "id": code,
        "shortDescription": {"text": cause.summary},
        "fullDescription": {"text": explanation.split("\n\n")[0][:1024]},
        "help": {"text": explanation, "markdown": explanation},
        "defaultConfiguration": {"level": level},
        "properties": {"tags": ["correctness", cause.symptom]},
    }


def _result(finding: Finding, rule_index: int) -> dict[str, Any]:
    # GitHub refuses a whole file in which one result has no location.
    place = finding.location or next(iter(finding.related), None) or _top_of_script()
    lines = [finding.message, *remarks(finding), *([f"Help: {finding.hint}"] if finding.hint else [])]
    return {
        "ruleId": finding.code,
        "ruleIndex": rule_index,
        "level": finding.severity,
        "message": _message("\n".join(lines)),
        "locations": [_location(place)],
        "relatedLocations": [{"id": at, **_location(other)} for at, other in enumerate(finding.related, 1)],
        "properties": {"symptom": finding.symptom, "subjects": finding.subjects, "ranks": finding.ranks},
    }


def _message(text: str) -> dict[str, str]:
    # `layers[0](x)` would otherwise be read as a link.
    return {"text": text.replace("](", "]\u200b(")}


def _location(place: Location) -> dict[str, Any]:
    region = {
        "startLine": max(place.line, 1),
        "startColumn": place.column,
        "endLine": place.end_line,
        "endColumn": place.end_column,
    }
    path = Path(place.file)
    artifact = (
        {"uri": path.as_uri()}
        if path.is_absolute()
        else {"uri": quote(os.fsencode(path.as_posix())), "uriBaseId": "%SRCROOT%"}
    )
    physical = {"artifactLocation": artifact, "region": {key: at for key, at in region.items() if at}}
    return {"physicalLocation": physical, **({"message": _message(place.note)} if place.note else {})}


def _top_of_script() -> Location:
    return shorten(Location(getattr(sys.modules["__main__"], "__file__", "."), 1), Path.cwd())
