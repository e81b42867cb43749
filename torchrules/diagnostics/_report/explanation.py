"""What `torchrules explain` prints."""

from rich.console import Console
from rich.markdown import Markdown
from rich.table import Table
from rich.text import Text

from torchrules.diagnostics._findings import CODES
from torchrules.diagnostics._report.phrases import Screen, printable


def print_explanation(code: str) -> None:
    cause = CODES[code]
    console = Console()
    page = f"## {code}\n\n{cause.summary}\n\nSymptom: `{cause.symptom}`\n\n{cause.explanation}"
    page = printable(page, console.encoding)
    if console.is_terminal and not console.options.ascii_only:
        console.print(Markdown(page), width=min(console.width, Screen.width))
    else:
        print(page)


def print_codes() -> None:
    console = Console()
    table = Table(box=None, pad_edge=False)
    table.add_column("code", no_wrap=True)
    table.add_column("meaning")
    for code, cause in sorted(CODES.items()):
        table.add_row(code, Text(printable(cause.summary, console.encoding)))
    console.print(table)
