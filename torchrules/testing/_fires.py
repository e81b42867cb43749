"""`assert_fires`, and the recorder behind it and the `rules` fixture."""

import inspect
from collections.abc import Sequence

from torchrules._events import Mode
from torchrules.diagnostics._model import MODES, Report, counted
from torchrules.diagnostics._record.inventory.rule_book import is_rule
from torchrules.diagnostics._report.phrases import name_some
from torchrules.diagnostics._session import Session
from torchrules.testing._assertion import Assertion, explained
from torchrules.testing._counter import ExactCounter

__tracebackhide__ = __unittest = True

_NOT_APPLIED = ("forward-called-directly", "rule-skipped")
_RUNS_UNDER = {
    "vjp": "reverse mode: backward, torch.autograd.grad, or torch.func's grad, vjp or jacrev",
    "jvp": "forward mode: torch.func's jvp or jacfwd, or forward_ad",
    "vmap": "torch.func.vmap, with a batched input",
}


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

    def stop(self, error: BaseException | None = None) -> Report:
        self._counter.stop()
        return self._session.stop(error)

    def count(self, rule: type, mode: Mode | None = None) -> int:
        """The number of runs in `mode`; by default, of the derivative in either direction."""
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
        if not total and mode in (None, "vjp") and self._counter.missed_compiled_backward:
            raise AssertionError(
                f"{rule.__name__} may have run in a compiled backward pass whose forward pass came earlier, "
                "where its runs cannot be counted. Call the compiled code inside the block."
            )
        return total

    def assert_fired(self, *rules: type, mode: Mode | None = None, times: int | None = None) -> None:
        """Assert what `assert_fires` does, about what has run so far."""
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
            if times is None or runs < times:
                complaints.append(self._explain_too_few(headline, rule, mode))
            else:
                complaints.append(headline)
        return "\n\n".join([*complaints, self._what_ran()]) if complaints else None

    def _explain_too_few(self, headline: str, rule: type, mode: Mode | None) -> str:
        """The headline, with those of the doctor's reasons that bear on `mode`."""
        causes = self._session.why_not(rule)
        if mode in ("forward", "vmap"):
            causes = [cause for cause in causes if cause.code in _NOT_APPLIED]
        elif mode == "jvp" or self._counter.count(rule, "vjp") or self._counter.count(rule, "jvp"):
            causes = [cause for cause in causes if cause.code != "rule-output-unused"]
        lines = [headline]
        if mode in _RUNS_UNDER and not causes and not self._counter.count(rule, mode):
            lines.append(f"It runs only under {_RUNS_UNDER[mode]}.")
        heirs = [other.__name__ for other in self._counter.counts() if rule in other.__mro__[1:]]
        if heirs:
            lines.append(f"A subclass is a rule of its own, so runs of {name_some(heirs)} do not count.")
        return explained("\n".join(lines), causes)

    def _what_ran(self) -> str:
        from torchrules.diagnostics._report.text import render_rules

        totals = self._counter.totals()
        return f"What ran:\n{render_rules(totals)}".rstrip() if totals else "No rule ran in any mode."


def _validate(caller: str, rules: Sequence[object], mode: object, times: object) -> None:
    if not rules:
        raise TypeError(f"{caller} needs at least one Rule or autograd.Function")
    for rule in rules:
        if not is_rule(rule):
            raise TypeError(
                f"{caller} takes concrete Rule and autograd.Function classes, got {rule!r}{_advice(rule)}"
            )
    if mode is not None and mode not in MODES:
        raise ValueError(f"{caller}: mode must be one of {', '.join(map(repr, MODES))}, got {mode!r}")
    if times is not None and (type(times) is not int or times < 0):
        raise ValueError(f"{caller}: times must be a whole number, 0 or more, got {times!r}")


def _advice(mistaken: object) -> str:
    owner = getattr(mistaken, "__self__", None)
    if is_rule(owner):
        return f"; pass {owner.__name__} itself"
    if isinstance(mistaken, str) and mistaken in MODES:
        return f"; write mode={mistaken!r}"
    if isinstance(mistaken, list | tuple | set):
        return "; pass each as an argument of its own"
    return "; pass the class, as in assert_fires(MyRule)" if inspect.isfunction(mistaken) else ""
