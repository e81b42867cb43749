"""`check`: a rule against finite differences, and each of its modes against the others."""

import re
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch

from torchrules._interop.from_function import rule_behind
from torchrules._rule.base import Rule
from torchrules._rule.watching.draws import RandomState
from torchrules.testing._check.checking import Checking
from torchrules.testing._check.modes import MODES
from torchrules.testing._check.point import Standard
from torchrules.testing._check.verdict import Verdict, describe

__all__ = ["check"]

_SYNONYMS = {"grad": "vjp", "reverse": "backward", "forward": "jvp", "gradgrad": "double_backward"}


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
            checking = Checking(rule, inputs, options or {}, state, asked=modes is not None)
            checking.run(chosen, Standard(reference, rtol, atol))
    finally:
        state.restore()
    if checking.failures:
        message = describe(checking.verdict, checking.failures, checking.suspect())
        raise AssertionError(message) from checking.error
    return checking.verdict


def _chosen(modes: Iterable[str] | None) -> list[str]:
    if modes is None:
        return list(MODES)
    names = [re.sub(r"\W+", "_", name).strip("_") for name in ([modes] if isinstance(modes, str) else modes)]
    names = [_SYNONYMS.get(name, name) for name in names]
    if not names or not set(names) <= set(MODES):
        unknown = [name for name in names if name not in MODES]
        raise ValueError(f"modes= has no such mode as {unknown}. Choose from {', '.join(MODES)}.")
    return [name for name in MODES if name in names]
