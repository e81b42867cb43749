"""Shows errors and progress while a long run is still going."""

import time
import zlib
from collections.abc import Collection
from pathlib import Path

from torchrules.diagnostics._model import Finding, counted
from torchrules.diagnostics._run.terminal import Terminal
from torchrules.diagnostics._triage import triage_findings

#: A run shorter than this, from its first backward pass, shows nothing but the report.
_PATIENCE_SECONDS = 2.0
#: Until then an error is only named, since the report that explains it may be moments away.
_LONG_RUN_SECONDS = 10.0
_LONGEST_SILENCE_SECONDS = 300.0


class LiveOutput:
    """Shows each confirmed error and, on a terminal, progress at growing intervals.

    Processes that share a terminal share a folder too, through which only the first says each thing.
    """

    def __init__(self, terminal: Terminal, ignore: Collection[str], root: Path, shared: Path | None) -> None:
        self._shared = shared
        self._first: dict[str, bool] = {}
        self._terminal = terminal
        self._ignore = ignore
        self._root = root
        self._began: float | None = None
        self._next_progress = _PATIENCE_SECONDS
        self._unnamed: list[Finding] = []
        self._unexplained: list[Finding] = []
        self._errors = 0

    def found(self, finding: Finding) -> None:
        for error in triage_findings([finding], self._ignore, self._root):
            self._errors += 1
            if self._is_first(f"{error.code} {error.location}"):
                self._unnamed.append(error)
                self._unexplained.append(error)
        self._show_errors(self._elapsed())

    def passed(self, passes: int) -> None:
        elapsed = self._elapsed()
        if self._unexplained:
            self._show_errors(elapsed)
        if elapsed >= self._next_progress:
            self._next_progress = elapsed + min(elapsed, _LONGEST_SILENCE_SECONDS)
            self._show_progress(passes)

    def _elapsed(self) -> float:
        now = time.monotonic()
        if self._began is None:
            self._began = now
        return now - self._began

    def _show_errors(self, elapsed: float) -> None:
        if elapsed < _PATIENCE_SECONDS or not self._unexplained:
            return
        unnamed, self._unnamed = self._unnamed, []
        if elapsed < _LONG_RUN_SECONDS:
            for error in unnamed:
                place = f" at {error.location.file}:{error.location.line}" if error.location else ""
                self._terminal.remark(f"torchrules: found error[{error.code}]{place}; details follow")
        else:
            from torchrules.diagnostics._report.text import render_findings

            errors, self._unexplained = self._unexplained, []
            self._terminal.interject(render_findings(errors, self._terminal.screen()))

    def _show_progress(self, passes: int) -> None:
        if self._terminal.interactive and self._is_first("progress"):
            errors = counted(self._errors, "error") if self._errors else "no errors"
            self._terminal.remark(f"torchrules: {counted(passes, 'backward pass')}, {errors} so far")

    def _is_first(self, topic: str) -> bool:
        if self._shared is not None and topic not in self._first:
            try:
                (self._shared / f"{zlib.crc32(ascii(topic).encode())}.said").touch(exist_ok=False)
                self._first[topic] = True
            except OSError:
                self._first[topic] = False
        return self._first.get(topic, True)
