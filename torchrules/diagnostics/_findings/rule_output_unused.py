"""A rule's output is computed and never used in a loss.

A derivative runs only if a gradient comes back through the rule's output. Often the next line goes on
with the rule's input by mistake.
"""

from torchrules.diagnostics._analysis import Analysis, Effect, Sign, graph, rules
from torchrules.diagnostics._record.facts import LeafFacts, RuleCall, RuleFacts
from torchrules.diagnostics._record.stacks import Site
from torchrules.diagnostics._writing import Cause, Fault, Faults, locate


def check(analysis: Analysis) -> Faults:
    for rule in analysis.rules:
        is_asked = rule is analysis.question.rule
        if not (is_asked or analysis.owes_a_derivative(rule)):
            continue
        for site, call in _unused_calls(rule, analysis).items():
            behind = graph.leaves_behind(*call.outputs)
            if not is_asked and not _was_meant_for_a_loss(call, behind, analysis):
                continue
            yield Fault(
                Effect.WEAKENED,
                f"{rule.name}'s derivative does not run: its output never reaches a loss",
                "use the value that apply returns; it does not change its argument in place",
                locate(site, "this result is not used in the loss"),
                rule=rule,
                signs=[not analysis.any_missing(behind) and _is_logged(call, analysis) and Sign.METRIC],
                about=[rule],
                explains=[rule, *(leaf for leaf in behind if leaf in analysis.missing)],
            )


def _unused_calls(rule: RuleFacts, analysis: Analysis) -> dict[Site | None, RuleCall]:
    """A recorded call of the rule for each line from which no call went into a loss."""
    calls = [call for during in analysis.passes for call in during.calls if call.rule is rule]
    if rule is analysis.question.rule:
        calls += rule.calls.values()
    recorded = {call.site: call for call in calls if rules.is_recorded(call)}
    if not recorded:
        return {}
    used = {value.call.site for value in analysis.loss_values() if value.call}
    return {site: call for site, call in recorded.items() if site not in used}


def _was_meant_for_a_loss(call: RuleCall, behind: list[LeafFacts], analysis: Analysis) -> bool:
    loss_may_be_to_come = analysis.run.cut_short and any(output.used for output in call.outputs)
    if loss_may_be_to_come or not any(map(analysis.is_wanted, behind)):
        return False
    # A rule that works elsewhere may give a spare output here, but not one that is made from weights alone.
    is_of_weights = all(value.leaf for value in call.inputs if value and value.tracked)
    return call.rule.never_fired or (is_of_weights and not any(output.used for output in call.outputs))


def _is_logged(call: RuleCall, analysis: Analysis) -> bool:
    escapes = (escape for during in analysis.run.passes for escape in during.escapes)
    return not call.in_training and any(value.call is call for value in graph.ancestry(escapes))


CAUSE = Cause("rule-output-unused", "rule-bypassed", "wrong tensor", __doc__, check=check)
