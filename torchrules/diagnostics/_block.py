"""`with torchrules.doctor() as report:`"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from torchrules.diagnostics import _model
from torchrules.diagnostics._notebook import display_in_notebook, name_cells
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
    saved = load_settings(root)
    settings = replace(
        saved,
        ignore=saved.ignore | known_codes([ignore] if isinstance(ignore, str) else ignore, "doctor()"),
        verify=saved.verify if verify is None else verify,
        trace=trace or saved.trace,
    )
    own = saved.source | known_sources([source] if isinstance(source, str) else source, "doctor()", root)
    session = Session(verify=settings.verify, trace_all=settings.traces_all, source=own, is_excerpt=True)
    report = Report()

    def fill(error: BaseException | None) -> None:
        status = status_after(error)
        found = session.stop(error if status else None)
        name_cells(found)
        vars(report).update(vars(triage(found, settings.ignore, root)), script_exit=status)
        display_in_notebook(report)

    session.start()
    try:
        yield report
    except BaseException as error:
        fill(error)
        raise
    fill(None)
