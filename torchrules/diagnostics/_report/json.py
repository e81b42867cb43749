"""The report as JSON. schema.json describes it."""

import json
from dataclasses import asdict

from torchrules.diagnostics._model import Report


def render(report: Report) -> str:
    return json.dumps(asdict(report), indent=2, allow_nan=False) + "\n"
