"""A rule ran, and its result went nowhere."""

import ast
from collections.abc import Iterator

from torchrules.diagnostics._findings._shared.case import Case
from torchrules.diagnostics._findings._shared.cause import Cause
from torchrules.diagnostics._findings._shared.history import ancestry, leaves_behind
from torchrules.diagnostics._findings._shared.source import Function, ancestors, expression_at, locate
from torchrules.diagnostics._findings._shared.wording import defined_at
from torchrules.diagnostics._model import Finding
from torchrules.diagnostics._record.facts import RuleCall, RuleFacts, Site, user_site


def check(case: Case) -> Iterator[Finding]:
    for rule in case.rules:
        asked = rule is case.question.rule
        if rule in case.claimed or not (
            asked or (rule.whose == "user" and rule.has_derivative and not case.fatal)
        ):
            continue
        for site, call in _unused_calls(rule, case).items():
            if not (asked or rule.never_fired or _is_discarded(site)):
                continue
            behind = [leaf for output in call.outputs for leaf in leaves_behind(output)]
            only_read = any(output.used for output in call.outputs) and not any(
                leaf in case.starved for leaf in behind
            )
            unfinished = case.run.cut_short and any(output.used for output in call.outputs)
            if not asked and (unfinished or not any(map(case.is_trained, behind))):
                continue
            case.claimed.update([rule, *(leaf for leaf in behind if leaf in case.starved)])
            logged = only_read and _escapes(call, case) and not asked and not call.in_training
            yield CAUSE.finding(
                [rule.name],
                f"{rule.name}'s derivative does not run: its output never reaches a loss",
                "use the value that apply returns; it does not change its argument in place",
                locate(site, "this result is not used in the loss"),
                defined_at(rule),
                severity="note" if logged else "warning",
                evidence=["its output is read as a number, so it may be only a metric" if logged else None],
            )


def _unused_calls(rule: RuleFacts, case: Case) -> dict[Site | None, RuleCall]:
    calls = [call for during in case.passes for call in during.calls if call.rule is rule]
    if rule is case.question.rule:
        calls += rule.calls.values()
    recorded = [call for call in calls if any(output.tracked for output in call.outputs)]
    in_a_loss = (
        {value.call for during in case.passes for value in case.history(during).values} if recorded else set()
    )
    used_sites = {user_site(call.stack) for call in in_a_loss if call}
    return {user_site(call.stack): call for call in recorded if user_site(call.stack) not in used_sites}


def _escapes(call: RuleCall, case: Case) -> bool:
    return any(
        value.call is call
        for value in ancestry(escape for during in case.run.passes for escape in during.escapes)
    )


def _is_discarded(site: Site | None) -> bool:
    """The call is a statement of its own, or is assigned to a local name that nothing reads."""
    node = expression_at(site) if site else None
    if not isinstance(node, ast.Call):
        return False
    statement = next(ancestors(node))
    function = next((each for each in ancestors(node) if isinstance(each, Function)), None)
    if function is None or function.name != "forward":
        return False
    if isinstance(statement, ast.Assign) and isinstance(target := statement.targets[0], ast.Name):
        reads = (
            each
            for each in ast.walk(function)
            if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Load)
        )
        return target.id != "_" and all(each.id != target.id for each in reads)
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
