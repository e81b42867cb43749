"""The doctor's side of stderr, which it shares with the script and its progress bars."""

import os
import sys
import textwrap
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

from torchrules.diagnostics._model import Report
from torchrules.diagnostics._report.phrases import Screen, printable

_NARROWEST = 40
#: Make room below, save the cursor, open a line above the script's unfinished one; then go back to that.
_OPEN_LINE, _RETURN = "\x1bD\x1b[A\x1b7\x1b[L\r", "\x1b8\x1b[B"


class Terminal:
    def __init__(self) -> None:
        # Our own copy, since scripts redirect and close `sys.stderr`.
        self._fd = os.open(os.devnull, os.O_WRONLY) if sys.stderr is None else os.dup(2)
        # On Windows this is the console's own stream, which takes UTF-8 where the bare descriptor does not.
        self._stream = open(self._fd, "wb", buffering=0, closefd=False)  # noqa: SIM115
        self._encoding = _encoding()
        self._forced = os.environ.get("FORCE_COLOR", "") not in ("", "0")
        self._plain = bool(os.environ.get("NO_COLOR"))
        self._columns = os.environ.get("COLUMNS", "")
        self.interactive = os.isatty(self._fd) and os.environ.get("TERM") != "dumb"

    def screen(self) -> Screen:
        width = int(self._columns) if self._columns.isdecimal() else 0
        if not width and os.isatty(self._fd):
            width = os.get_terminal_size(self._fd).columns
        colour = (self.interactive or self._forced) and not self._plain
        return Screen(max(width or Screen.width, _NARROWEST), colour, self._encoding)

    def show(self, report: Report) -> None:
        from torchrules.diagnostics._report.text import render

        self.write("\n" + render(report, self.screen()))

    def write(self, text: str) -> None:
        flush_script_output()
        self._send(text)

    def interject(self, text: str) -> None:
        """Show whole lines while the script runs, leaving whatever it is drawing intact."""
        bars = _tqdm_bars()
        if bars is None and self.interactive:
            text = "".join(f"{_OPEN_LINE}{line}{_RETURN}" for line in text.splitlines())
        with bars or nullcontext():
            if not self.interactive:
                flush_script_output()  # In a log that has both streams, the last buffer may end in mid-line.
            self._send(text)

    def remark(self, text: str) -> None:
        lines = textwrap.wrap(
            printable(text, self._encoding),
            self.screen().width,
            subsequent_indent="  ",
            break_on_hyphens=False,
        )
        self.interject("".join(f"{line}\n" for line in lines))

    def _send(self, text: str) -> None:
        data = text.encode(self._encoding, "backslashreplace")
        with suppress(OSError):  # The reader has gone, as after `| head`.
            while data:
                data = data[self._stream.write(data) or 0 :]


def flush_script_output() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with suppress(Exception):  # Closed, or replaced by anything at all.
            if stream is not None:
                stream.flush()


def _encoding() -> str:
    # In the C locale Python writes UTF-8 anyway, but the terminal may not read it.
    if os.environ.get("LC_ALL") in ("C", "POSIX") and "PYTHONIOENCODING" not in os.environ:
        return "ascii"
    return getattr(sys.stderr, "encoding", None) or "utf-8"


def _tqdm_bars() -> AbstractContextManager[Any] | None:
    """A block during which the script's tqdm bars are off the screen, if it has any."""
    tqdm: Any = getattr(sys.modules.get("tqdm"), "tqdm", None)
    return tqdm.external_write_mode(file=sys.stderr) if getattr(tqdm, "_instances", None) else None
