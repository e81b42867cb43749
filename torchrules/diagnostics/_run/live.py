"""What a long run shows before it ends."""

import time
import zlib
from collections.abc import Collection
from pathlib import Path

from torchrules.diagnostics._model import Finding
from torchrules.diagnostics._report.wording import counted
from torchrules.diagnostics._run.terminal import Terminal
from torchrules.diagnostics._triage import triage_findings

#: A run shorter than this, from its first backward pass, shows nothing but the report.
_PATIENCE_SECONDS = 2.0
_LONGEST_SILENCE_SECONDS = 300.0


class Live:
    """Shows each confirmed error once and, on a terminal, progress at growing intervals.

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
        self._waiting: list[Finding] = []
        self._errors = 0

    def found(self, finding: Finding) -> None:
        self._waiting += triage_findings([finding], self._ignore, self._root)
        if self._elapsed() >= _PATIENCE_SECONDS:
            self._show_waiting()

    def passed(self, passes: int) -> None:
        elapsed = self._elapsed()
        if elapsed < self._next_progress:
            return
        self._next_progress = elapsed + min(elapsed, _LONGEST_SILENCE_SECONDS)
        self._show_waiting()
        if self._terminal.interactive and self._is_first("progress"):
            errors = counted(self._errors, "error") if self._errors else "no errors"
            self._terminal.remark(f"torchrules: {counted(passes, 'backward pass')}, {errors} so far")

    def _elapsed(self) -> float:
        now = time.monotonic()
        if self._began is None:
            self._began = now
        return now - self._began

    def _show_waiting(self) -> None:
        findings, self._waiting = self._waiting, []
        self._errors += len(findings)
        findings = [finding for finding in findings if self._is_first(f"{finding.code} {finding.location}")]
        if findings:
            from torchrules.diagnostics._report.text import render_findings

            self._terminal.interject(render_findings(findings, self._terminal.screen()))

    def _is_first(self, topic: str) -> bool:
        if self._shared is not None and topic not in self._first:
            try:
                (self._shared / f"{zlib.crc32(ascii(topic).encode())}.said").touch(exist_ok=False)
                self._first[topic] = True
            except OSError:
                self._first[topic] = False
        return self._first.get(topic, True)
