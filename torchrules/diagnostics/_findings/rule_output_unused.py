"""A rule's output is computed and never used in a loss.

A derivative runs only if a gradient comes back through the rule's output. Often the next line goes on
with the rule's input by mistake.
"""

from collections.abc import Iterator

from torchrules.diagnostics._findings._analysis.ancestry import ancestry, leaves_behind
from torchrules.diagnostics._findings._analysis.case import Case
from torchrules.diagnostics._findings._analysis.rules import is_recorded, owes_a_derivative
from torchrules.diagnostics._findings._analysis.severity import Effect, Sign
from torchrules.diagnostics._findings._source.syntax import locate
from torchrules.diagnostics._findings._writing.cause import Cause, Fault, Rank
from torchrules.diagnostics._findings._writing.wording import defined_at
from torchrules.diagnostics._record.facts import Leaf, RuleCall, RuleFacts, Site, user_site


def check(case: Case) -> Iterator[Fault]:
    for rule in case.rules:
        is_asked = rule is case.question.rule
        if not (is_asked or owes_a_derivative(rule, case)):
            continue
        for site, call in _unused_calls(rule, case).items():
            behind = leaves_behind(*call.outputs)
            if not is_asked and not _was_meant_for_a_loss(call, behind, case):
                continue
            yield Fault(
                Effect.WEAKENED,
                f"{rule.name}'s derivative does not run: its output never reaches a loss",
                "use the value that apply returns; it does not change its argument in place",
                locate(site, "this result is not used in the loss"),
                [defined_at(rule)],
                names=[rule.name],
                signs=[not case.any_starved(behind) and _is_logged(call, case) and Sign.METRIC],
                about=[rule],
                explains=[rule, *(leaf for leaf in behind if leaf in case.starved)],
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
    if loss_may_be_to_come or not any(map(case.is_wanted, behind)):
        return False
    # A rule that works elsewhere may give a spare output here, but not one that is made from weights alone.
    is_of_weights = all(value.leaf for value in call.inputs if value and value.tracked)
    return call.rule.never_fired or (is_of_weights and not any(output.used for output in call.outputs))


def _is_logged(call: RuleCall, case: Case) -> bool:
    escapes = (escape for during in case.run.passes for escape in during.escapes)
    return not call.in_training and any(value.call is call for value in ancestry(escapes))


CAUSE = Cause("rule-output-unused", "rule-bypassed", Rank.WRONG_TENSOR, __doc__, check=check)
