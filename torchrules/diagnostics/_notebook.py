"""What the doctor does differently under IPython and Jupyter."""

import sys
from typing import Any

from torchrules.diagnostics._model import Location, Report


def name_cells(report: Report) -> None:
    """Call a cell `In[3]`, as tracebacks do, in place of the made-up file it was compiled from."""
    shell = _shell()
    if shell is None:
        return
    for place in _places(report):
        if (cell := shell.compile.format_code_name(place.file)) is not None:
            place.file = cell[1]


def display_in_notebook(report: Report) -> None:
    if _shell() is not None:
        sys.modules["IPython.display"].display(report)


def _places(report: Report) -> list[Location]:
    places = [place for finding in report.findings for place in (finding.location, *finding.related)]
    places += [edge.cut for edge in report.graph.edges] if report.graph else []
    return [place for place in places if place is not None]


def _shell() -> Any:
    ipython = sys.modules.get("IPython")
    return ipython and ipython.get_ipython()
