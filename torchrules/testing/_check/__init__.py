"""`check`: a rule against finite differences, and each of its modes against the others."""

import functools
import re
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch

from torchrules import _events
from torchrules._errors import RuleError
from torchrules._interop.from_function import rule_behind
from torchrules._rule.base import Rule
from torchrules._rule.reading.blame import Mistake
from torchrules._rule.watching.draws import RandomState
from torchrules.testing._check import conduct
from torchrules.testing._check.gradient import check_gradient, looks_like_a_surrogate
from torchrules.testing._check.modes import MODES
from torchrules.testing._check.point import Criteria, Point
from torchrules.testing._check.subject import Subject
from torchrules.testing._check.verdict import Failure, Refusal, Verdict, failure_message

__all__ = ["check"]

_SYNONYMS = {"grad": "vjp", "reverse": "backward", "forward": "jvp", "gradgrad": "double_backward"}
#: The modes in which torch ignores a plain Function's backward.
_DROPPED_BY_TORCH = ("compile_grad", "export")
#: The modes that every rule must serve.
_PLAIN = ("backward", "checkpoint")
#: How vmap refuses ops such as `nonzero` and indexing with a mask.
_DYNAMIC_SHAPE = re.compile("dynamic shape|differently shaped Tensor")
_LONGEST_HEADLINE = 400


def check(
    rule: type,
    /,
    *inputs: Any,
    options: dict[str, Any] | None = None,
    reference: Callable[..., Any] | None = None,
    modes: Iterable[str] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> Verdict:
    """Assert that a `Rule` or an `autograd.Function` is right at these inputs, in every mode.

    The derivative is compared with finite differences in double precision, or with the autograd
    derivative of `reference`. A surrogate with no reference is checked for consistency. The result
    lists the modes that passed and those that the rule rightly refuses.
    """
    __tracebackhide__ = True
    if not (isinstance(rule, type) and issubclass(rule, (Rule, torch.autograd.Function))):
        raise TypeError(f"check takes a Rule or an autograd.Function, the class itself; not {rule!r}.")
    rule = rule_behind(rule) or rule
    chosen = _chosen(modes)
    state = RandomState()
    try:
        with torch.inference_mode(False), torch.enable_grad(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"torch\b")
            warnings.filterwarnings("ignore", "There is a performance drop")
            checker = _Checker(rule, inputs, options or {}, state, asked=modes is not None)
            checker.run(chosen, Criteria(reference, rtol, atol))
    finally:
        state.restore()
    if checker.failures:
        message = failure_message(checker.verdict, checker.failures, checker.suspect())
        raise AssertionError(message) from checker.error
    return checker.verdict


def _chosen(modes: Iterable[str] | None) -> list[str]:
    if modes is None:
        return list(MODES)
    names = [re.sub(r"\W+", "_", name).strip("_") for name in ([modes] if isinstance(modes, str) else modes)]
    names = [_SYNONYMS.get(name, name) for name in names]
    if not names or not set(names) <= set(MODES):
        unknown = [name for name in names if name not in MODES]
        raise ValueError(f"modes= has no such mode as {unknown}. Choose from {', '.join(MODES)}.")
    return [name for name in MODES if name in names]


class _Checker:
    """Runs the checks in order, and tells the errors that are failures from those that are fair refusals."""

    def __init__(
        self, rule: type, inputs: tuple[Any, ...], options: dict[str, Any], state: RandomState, *, asked: bool
    ) -> None:
        self.given = Subject(rule, inputs, options, state, widen=False)
        self._widened = functools.partial(Subject, rule, inputs, options, state, widen=True)
        #: Whether the user chose the modes.
        self.asked = asked
        self.verdict = Verdict(rule.__name__)
        self.failures: list[Failure] = []
        self.error: Exception | None = None
        self.verdict.notes += [
            f"`{path}` is taken as a constant: it has too few bits to vary" for path in self.given.coarse
        ]
        if not self.given.primals:
            raise ValueError(
                f"check({rule.__name__}, ...) needs a floating-point or complex tensor as an input."
            )

    def run(self, modes: list[str], criteria: Criteria) -> None:
        point = self.find_point(criteria)
        if point is None:
            return
        steps: list[Callable[[Point], list[Failure]]] = [conduct.is_elementwise]
        if any(MODES[mode].family != "forward" for mode in modes) or not point.by_differences:
            steps = [conduct.changes_nothing, *steps, self.check_gradient, conduct.keeps_dtypes]
        for step in steps:
            try:
                self.failures += step(point)
            except Exception as error:
                self.fail("backward", error)
            if self.failures:  # Every mode would only say the same again.
                return
        for mode in modes:
            self.check_mode(point, mode)

    def find_point(self, criteria: Criteria) -> Point | None:
        try:
            outputs = self.given(self.given.primals)
        except Exception as error:
            self.fail("forward", error)
            return None
        if not outputs:
            raise ValueError(f"{self.given.name} has no floating-point or complex output to check.")
        try:
            wide = self._widened()  # A device may have no double precision.
            wide(wide.primals)
        except Exception as error:
            self.verdict.notes.append(f"checked loosely, since forward fails in double precision: {error}")
            return Point(self.given, self.given, criteria)
        point = Point(wide, self.given, criteria)
        if point.rounding:
            self.verdict.notes.append("checked in single precision, in which forward computes")
        return point

    def check_gradient(self, point: Point) -> list[Failure]:
        failures = check_gradient(point)
        is_undecided = not point.subject.declares and not point.surrogate
        if is_undecided and (failures or point.has_reference) and looks_like_a_surrogate(point):
            point.surrogate = True
            if not point.has_reference:
                self.verdict.notes.append("taken for a surrogate, since forward is flat or the identity")
                failures = check_gradient(point)
        if not failures:
            self.verdict.notes += point.notes
        return failures

    def check_mode(self, point: Point, mode: str) -> None:
        subject = point.subject
        if not subject.is_rule and mode in _DROPPED_BY_TORCH and not self.asked:
            self.verdict.refused[mode] = "torch differentiates a Function's forward here; see from_function"
            return
        try:
            with _DerivativeRuns(subject.rule) as runs:
                failures = MODES[mode].run(point)
        except Exception as error:
            if mode not in _PLAIN and _DYNAMIC_SHAPE.search(f"{error!r} {error.__cause__!r}"):
                self.verdict.refused[mode] = (
                    "a shape depends on a tensor's values, which this mode cannot follow"
                )
            elif self.is_fair(error, mode):
                self.verdict.refused[mode] = _headline(error)
            else:
                self.fail(mode, error)
            return
        by_autograd = getattr(subject.rule, "derivative", None) == "autograd"
        if subject.is_rule and not runs.count and not by_autograd:
            failures.append(Failure("the rule's derivative did not run."))
        for failure in failures:
            failure.mode = mode
            if mode == "jacfwd_jacfwd" and not subject.is_rule and failure.actual == 0:
                failure.cause = "torch does not differentiate a Function's jvp in forward mode. Write a Rule."
        self.failures += failures
        if not failures:
            self.verdict.passed.append(mode)

    def is_fair(self, error: Exception, mode: str) -> bool:
        """Whether the error is a refusal, and not a mistake in the rule."""
        subject, family = self.given, MODES[mode].family
        if isinstance(error, Refusal):
            return True
        if subject.is_sparse and mode not in _PLAIN:
            return not isinstance(error, Mistake)  # Torch has few of its transforms for sparse tensors.
        if not subject.is_rule:
            if mode == "forward_ad":
                return not subject.writes("jvp")
            return mode not in _PLAIN
        if family == "traced" and not subject.declares:
            return True
        return isinstance(error, RuleError) and not _is_mistake(error) and mode not in _PLAIN

    def fail(self, mode: str, error: Exception) -> None:
        cause = (
            _message(error) if isinstance(error, RuleError) else f"{type(error).__name__}: {_headline(error)}"
        )
        if mode in MODES and MODES[mode].family == "traced":
            cause = f"it does not compile without a graph break. {cause}"
        self.failures.append(Failure(cause.replace("\n", " "), mode=mode))
        self.error = self.error or error

    def suspect(self) -> Any:
        """The method that the first failure points to."""
        mode = self.failures[0].mode
        order = ["partials", "vjp", "backward", "jvp", "forward"]
        if mode in ("forward", "vmap"):
            order.insert(0, mode)
        elif MODES[mode].family == "forward":
            order.insert(0, "jvp")
        return next(getattr(self.given.written, name) for name in order if self.given.writes(name))


class _DerivativeRuns(_events.Observer):
    counts_compiled = True

    def __init__(self, rule: type) -> None:
        self.rule, self.count = rule, 0

    def __enter__(self) -> "_DerivativeRuns":
        _events.subscribe(self)
        return self

    def __exit__(self, *error: object) -> None:
        _events.unsubscribe(self)

    def ran(self, rule: type, mode: _events.Mode) -> None:
        self.count += rule is self.rule and mode in ("vjp", "jvp")


def _is_mistake(error: Exception) -> bool:
    """Whether a method returned or changed what it must not, or needs a mark that it lacks."""
    return isinstance(error, Mistake) or "@torchrules.opaque" in str(error)


def _message(error: Exception) -> str:
    """The error's text without the traceback that Dynamo appends, which is of our own frames."""
    return str(error).partition("\nfrom user code:")[0].strip()


def _headline(error: Exception) -> str:
    lines = _message(error).splitlines() or [type(error).__name__]
    return " ".join(line.strip() for line in lines[:2])[:_LONGEST_HEADLINE]
