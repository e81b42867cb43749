"""The doctor in code: `with torchrules.doctor() as report:`, in a script or a notebook."""

import linecache
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torchrules.diagnostics import _model
from torchrules.diagnostics._settings import TRACES, UsageError, known_codes, known_sources, load_settings
from torchrules.diagnostics._statuses import status_after
from torchrules.diagnostics._triage import triage


class Report(_model.Report):
    """Everything the doctor found in one run. Print it for the terminal report."""

    def render(self, format: str = "text") -> str:
        """The report as `"text"`, `"json"`, `"sarif"` or `"html"`."""
        from torchrules.diagnostics._report import render

        return render(self, format)

    def __str__(self) -> str:
        return self.render()

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        return {"text/plain": self.render(), "text/html": self._repr_html_()}

    def _repr_html_(self) -> str:
        from torchrules.diagnostics._report.html import render_embedded

        return render_embedded(self)


@contextmanager
def doctor(
    *,
    verify: bool | None = None,
    trace: str | None = None,
    ignore: Iterable[str] = (),
    source: Iterable[str] = (),
) -> Iterator[Report]:
    """Watch the block. The report is filled in when the block ends, even by an exception.

    The options are the command line's; those left out come from `[tool.torchrules]`.
    """
    from torchrules.diagnostics._session import Session

    if trace not in (None, *TRACES):
        raise UsageError(f"doctor(): trace must be one of {', '.join(TRACES)}, got {trace!r}")
    root = Path.cwd()
    settings = load_settings(root).overridden(
        known_codes(ignore, "doctor()"), known_sources(source, "doctor()", root), verify=verify, trace=trace
    )
    session = Session(**settings.session_options, is_excerpt=True)
    report = Report()

    def fill(error: BaseException | None) -> None:
        status = status_after(error)
        found = session.stop(error if status else None)
        _name_cells(found)
        vars(report).update(vars(triage(found, settings.ignore, root)), script_exit=status)
        _display_in_notebook(report)

    session.start()
    try:
        yield report
    except BaseException as error:
        fill(error)
        raise
    fill(None)


def _name_cells(report: _model.Report) -> None:
    """Call each cell in the report `In[3]`, as tracebacks do, in place of the made-up file it was compiled from."""
    for place in _model.places_in(report):
        if name := cell_name(place.file):
            linecache.cache[name] = (0, None, linecache.getlines(place.file), name)
            place.file = name


def cell_name(file: str) -> str | None:
    shell = _shell()
    label = shell and shell.compile.format_code_name(file)
    return label[1] if label else None


def _display_in_notebook(report: Report) -> None:
    if _shell() is not None:
        sys.modules["IPython.display"].display(report)


def _shell() -> Any:
    ipython = sys.modules.get("IPython")
    return ipython and ipython.get_ipython()
