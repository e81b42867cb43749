"""A rule's result cannot carry a gradient."""

import ast
from collections.abc import Iterator

from torchrules.diagnostics._findings._shared.case import Case
from torchrules.diagnostics._findings._shared.cause import Blame, Cause
from torchrules.diagnostics._findings._shared.cuts import applied_at, cut_finding, idle_rule_cuts
from torchrules.diagnostics._findings._shared.history import Cut, leaves_behind
from torchrules.diagnostics._findings._shared.source import (
    ancestors,
    definition_of,
    locate_node,
    locate_return,
)
from torchrules.diagnostics._model import Finding, Location
from torchrules.diagnostics._record.facts import RuleFacts


def check(case: Case) -> Iterator[Finding]:
    for _, cut in idle_rule_cuts(case):
        found = blame(cut)
        if found and not any(leaf in case.starved for leaf in leaves_behind(cut.source)):
            yield cut_finding(case, CAUSE, found, cut)


def blame(cut: Cut) -> Blame | None:
    call = cut.value.call
    if (
        call is None
        or cut.value.tracked
        or call.grad_off
        or cut.source not in call.inputs
        or call.rule.whose == "torch"
    ):
        return None
    rule = call.rule
    if not cut.value.floating:
        place = (
            locate_return(rule.methods["forward"], "this is not a floating-point tensor")
            if rule.whose == "user"
            else None
        )
        hint = "return the same values in a floating-point dtype, and cast them later if need be"
        return Blame(
            place or applied_at(call),
            hint,
            [applied_at(call)],
            message=f"{rule.name} returns integers or booleans",
        )
    hint = "mark only the outputs that have no derivative, such as indices and masks"
    message = f"{rule.name}'s output is marked non-differentiable"
    return Blame(_marking(rule) or applied_at(call), hint, [applied_at(call)], message=message)


def _marking(rule: RuleFacts) -> Location | None:
    for code in rule.methods.values() if rule.whose == "user" else ():
        function = definition_of(code)
        for node in ast.walk(function) if function else ():
            if isinstance(node, ast.Attribute) and node.attr == "mark_non_differentiable":
                return locate_node(code.co_filename, next(ancestors(node)), "marked here")
    return None


CAUSE = Cause(
    "rule-output-constant",
    "rule-bypassed",
    "A rule's output is an integer, or is marked non-differentiable.",
    """
    Integer and boolean tensors cannot require grad, and nor can an output that was passed to
    `ctx.mark_non_differentiable`. No gradient comes back through them, so `backward` never runs.

    Return quantised values as floats.
    """,
    check=check,
    blame=blame,
)
