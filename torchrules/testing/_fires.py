"""`assert_fires`, and the recorder behind it and the `rules` fixture."""

from collections.abc import Sequence
from typing import get_args

from torchrules._events import Mode
from torchrules.diagnostics._report.wording import counted
from torchrules.diagnostics._session import Session
from torchrules.testing._assertion import Assertion, explained
from torchrules.testing._counter import ExactCounter, is_rule

__tracebackhide__ = __unittest = True


def assert_fires(*rules: type, mode: Mode | None = None, times: int | None = None) -> Assertion["RuleRuns"]:
    """Assert that each `Rule` or `autograd.Function` runs in the block or the decorated test.

    By default its derivative must run, in either direction; `mode` asks for `"forward"`, `"vjp"`, `"jvp"`
    or `"vmap"` instead. `times` is the exact number of runs, so `times=0` asserts that there is none.
    """
    _validate("assert_fires", rules, mode, times)
    return Assertion(lambda: RuleRuns(rules), lambda runs: runs._complaint(rules, mode, times))


class RuleRuns:
    """How often each rule has run since recording began."""

    def __init__(self, of_interest: Sequence[type] | None = None) -> None:
        self._counter = ExactCounter(of_interest)
        self._session = Session(trace_all=True)

    def start(self) -> None:
        self._session.start()
        self._counter.start()

    def stop(self) -> None:
        self._counter.stop()
        self._session.stop()

    def count(self, rule: type, mode: Mode | None = None) -> int:
        """Runs in `mode`; by default, runs of the derivative in either direction."""
        _validate("count", [rule], mode, None)
        total = 0
        for each in ("vjp", "jvp") if mode is None else (mode,):
            runs = self._counter.count(rule, each)
            if runs is None:
                raise AssertionError(
                    f"{rule.__name__} is inside compiled code where its runs cannot be counted. "
                    "Assert on the uncompiled model, or make it a Rule."
                )
            total += runs
        return total

    def assert_fired(self, *rules: type, mode: Mode | None = None, times: int | None = None) -> None:
        """Like `assert_fires`, for what has run so far."""
        _validate("assert_fired", rules, mode, times)
        if complaint := self._complaint(rules, mode, times):
            raise AssertionError(complaint)

    def _complaint(self, rules: Sequence[type], mode: Mode | None, times: int | None) -> str | None:
        complaints = []
        for rule in rules:
            runs = self.count(rule, mode)
            if runs == times or (runs and times is None):
                continue
            headline = f"{rule.__name__}'s {mode or 'derivative'} "
            headline += f"ran {counted(runs, 'time')}" if runs else "did not run"
            headline += "." if times is None else f"; expected {counted(times, 'time')}."
            too_few = times is None or runs < times
            complaints.append(explained(headline, self._session.why_not(rule) if too_few else []))
        return "\n\n".join([*complaints, self._what_ran()]) if complaints else None

    def _what_ran(self) -> str:
        from torchrules.diagnostics._report.text import render_rules

        totals = self._counter.totals()
        return f"What ran:\n{render_rules(totals)}".rstrip() if totals else "No rule ran in any mode."


def _validate(caller: str, rules: Sequence[object], mode: object, times: object) -> None:
    if not rules:
        raise TypeError(f"{caller} needs at least one Rule or autograd.Function")
    for rule in rules:
        if not is_rule(rule):
            owner = getattr(rule, "__self__", None)
            advice = f"; pass {owner.__name__} itself" if is_rule(owner) else ""
            raise TypeError(
                f"{caller} takes concrete Rule and autograd.Function classes, got {rule!r}{advice}"
            )
    if mode is not None and mode not in get_args(Mode):
        raise ValueError(
            f"{caller}: mode must be one of {', '.join(map(repr, get_args(Mode)))}, got {mode!r}"
        )
    if times is not None and (type(times) is not int or times < 0):
        raise ValueError(f"{caller}: times must be a whole number, 0 or more, got {times!r}")
