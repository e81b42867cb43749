"""What the doctor does differently under IPython and Jupyter."""

import linecache
import sys
from typing import Any

from torchrules.diagnostics._model import Report, places_in


def name_cells(report: Report) -> None:
    """Call a cell `In[3]`, as tracebacks do, in place of the made-up file it was compiled from."""
    for place in places_in(report):
        if name := cell_name(place.file):
            linecache.cache[name] = (0, None, linecache.getlines(place.file), name)
            place.file = name


def cell_name(file: str) -> str | None:
    shell = _shell()
    label = shell and shell.compile.format_code_name(file)
    return label[1] if label else None


def display_in_notebook(report: Report) -> None:
    if _shell() is not None:
        sys.modules["IPython.display"].display(report)


def _shell() -> Any:
    ipython = sys.modules.get("IPython")
    return ipython and ipython.get_ipython()
