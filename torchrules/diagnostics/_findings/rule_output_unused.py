"""A rule ran, and its result went nowhere."""

import ast
from collections.abc import Iterator

from torchrules.diagnostics._findings._analysis.ancestry import ancestry, leaves_behind
from torchrules.diagnostics._findings._analysis.case import Case
from torchrules.diagnostics._findings._analysis.rules import is_recorded, owes_a_derivative
from torchrules.diagnostics._findings._source.locations import locate
from torchrules.diagnostics._findings._source.syntax import (
    expression_at,
    function_around,
    parent_of,
    variables_in,
)
from torchrules.diagnostics._findings._writing.cause import Cause
from torchrules.diagnostics._findings._writing.places import defined_at
from torchrules.diagnostics._model import Finding
from torchrules.diagnostics._record.facts import Leaf, RuleCall, RuleFacts, Site, user_site


def check(case: Case) -> Iterator[Finding]:
    for rule in case.rules:
        is_asked = rule is case.question.rule
        if rule in case.claimed or not (is_asked or owes_a_derivative(rule, case)):
            continue
        for site, call in _unused_calls(rule, case).items():
            behind = leaves_behind(*call.outputs)
            if not is_asked and not _was_meant_for_a_loss(call, behind, case):
                continue
            is_metric = not is_asked and not case.any_starved(behind) and _is_logged(call, case)
            case.claimed.update([rule, *(leaf for leaf in behind if leaf in case.starved)])
            yield CAUSE.finding(
                [rule.name],
                f"{rule.name}'s derivative does not run: its output never reaches a loss",
                "use the value that apply returns; it does not change its argument in place",
                locate(site, "this result is not used in the loss"),
                defined_at(rule),
                severity="warning",
                excuse="its output is read as a number, so it may be only a metric" if is_metric else None,
            )


def _unused_calls(rule: RuleFacts, case: Case) -> dict[Site | None, RuleCall]:
    """By line, where no call at that line went into a loss."""
    calls = [call for during in case.passes for call in during.calls if call.rule is rule]
    if rule is case.question.rule:
        calls += rule.calls.values()
    recorded = {user_site(call.stack): call for call in calls if is_recorded(call)}
    if not recorded:
        return {}
    used = {user_site(value.call.stack) for value in case.loss_values() if value.call}
    return {site: call for site, call in recorded.items() if site not in used}


def _was_meant_for_a_loss(call: RuleCall, behind: list[Leaf], case: Case) -> bool:
    loss_may_be_to_come = case.run.cut_short and any(output.used for output in call.outputs)
    if loss_may_be_to_come or not any(map(case.is_trained, behind)):
        return False
    return call.rule.never_fired or _is_discarded(user_site(call.stack))


def _is_logged(call: RuleCall, case: Case) -> bool:
    escapes = (escape for during in case.run.passes for escape in during.escapes)
    return not call.in_training and any(value.call is call for value in ancestry(escapes))


def _is_discarded(site: Site | None) -> bool:
    """In a `forward`, the call is a statement of its own, or is assigned to a name that nothing reads."""
    node = expression_at(site) if site else None
    function = function_around(node) if isinstance(node, ast.Call) else None
    if function is None or function.name != "forward":
        return False
    statement = parent_of(node)
    if isinstance(statement, ast.Assign) and isinstance(target := statement.targets[0], ast.Name):
        return target.id != "_" and target.id not in variables_in(function, ast.Load)
    return isinstance(statement, ast.Expr)


CAUSE = Cause(
    "rule-output-unused",
    "rule-bypassed",
    "A rule's output is computed and never used in a loss.",
    """
    A derivative runs only if a gradient comes back through the rule's output. Often the next line goes on
    with the rule's input by mistake.
    """,
    check=check,
)
