"""A report in each format: one module a format, each with `render(report) -> str`."""

from importlib import import_module

from torchrules.diagnostics._model import Report
from torchrules.diagnostics._settings import FORMATS, UsageError


def render(report: Report, format: str) -> str:
    if format not in FORMATS:
        raise UsageError(f"format must be one of {', '.join(FORMATS)}, got {format!r}")
    rendered: str = import_module(f"{__name__}.{format}").render(report)
    return rendered
