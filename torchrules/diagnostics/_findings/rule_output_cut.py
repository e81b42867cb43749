"""A rule's output is cut from the graph before the loss.

The rule made its graph node, but the value then lost its history, so no gradient comes back to the
node. The finding points at the line of that cut.

In `x + (MyRule.apply(x) - x).detach()` the gradient is meant to go round the rule. That gets a note, as
does an output that is detached to be the target for the rule's own input.
"""

from torchrules.diagnostics._analysis import Analysis, Cut, rules
from torchrules.diagnostics._record.facts import RuleCall
from torchrules.diagnostics._writing import Cause, Faults, cut_faults


def check(analysis: Analysis) -> Faults:
    return cut_faults.around_rules(
        analysis, _call_before, lambda call, _: rules.is_recorded(call), "its output is cut from the loss"
    )


def _call_before(cut: Cut) -> RuleCall | None:
    return None if cut.value.call or cut.value.derivative else rules.idle_call_among(cut.behind, cut)


CAUSE = Cause("rule-output-cut", "rule-bypassed", "cut around a rule", __doc__, check=check)
