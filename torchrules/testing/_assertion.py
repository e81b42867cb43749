"""What the assertions share: each is a context manager and a decorator, and fails in the doctor's words."""

import functools
import inspect
from collections.abc import Callable, Iterable
from pathlib import Path
from types import TracebackType
from typing import Any, Generic, Protocol, TypeVar, cast

from torchrules.diagnostics._model import Finding, Report
from torchrules.diagnostics._triage import shorten_finding

# Pytest and unittest leave frames of this module out of a failure.
__tracebackhide__ = __unittest = True


class Recording(Protocol):
    def start(self) -> None: ...

    def stop(self, error: BaseException | None) -> Report:
        """Stop recording and report. `error` is the exception that ended the block."""


R = TypeVar("R", bound=Recording)
Test = TypeVar("Test", bound=Callable[..., Any])


class Assertion(Generic[R]):
    """Records a block afresh each time it is entered, and fails with whatever complaint `judge` returns."""

    def __init__(self, record: Callable[[], R], judge: Callable[[R], str | None]) -> None:
        self._record = record
        self._judge = judge
        self._open: list[R] = []

    def __enter__(self) -> R:
        recording = self._record()
        recording.start()
        self._open.append(recording)
        return recording

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        recording = self._open.pop()
        try:
            complaint = self._judge(recording) if error is None else None
        finally:
            report = recording.stop(error)
        causes = [finding for finding in report.findings if finding.symptom == "backward-failed"]
        if error is not None and causes:
            _add_note(error, explained("The torchrules doctor found:", causes))
        if complaint:
            raise AssertionError(complaint)

    def __call__(self, test: Test) -> Test:
        if inspect.isclass(test) or inspect.isgeneratorfunction(test) or inspect.isasyncgenfunction(test):
            raise TypeError(f"decorate a test function, or use `with`: {test.__name__} would not be checked")

        def checked(*args: Any, **kwargs: Any) -> Any:
            with Assertion(self._record, self._judge):
                return test(*args, **kwargs)

        async def awaited(*args: Any, **kwargs: Any) -> Any:
            with Assertion(self._record, self._judge):
                return await test(*args, **kwargs)

        return cast(Test, functools.wraps(test)(awaited if inspect.iscoroutinefunction(test) else checked))


def explained(headline: str, findings: Iterable[Finding]) -> str:
    """The headline, and under it the findings as the doctor prints them."""
    from torchrules.diagnostics._report.text import render_findings  # Only a failure needs rich.

    causes = render_findings(shorten_finding(finding, Path.cwd()) for finding in findings)
    return f"{headline}\n\n{causes}".rstrip()


def _add_note(error: BaseException, note: str) -> None:
    """Do what `add_note` does from Python 3.11. Pytest shows the notes on any version."""
    vars(error).setdefault("__notes__", []).append(note)
