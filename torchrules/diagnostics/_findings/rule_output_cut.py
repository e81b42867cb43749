"""A rule's output is cut from the graph before the loss.

The rule made its graph node, but the value then lost its history, so no gradient comes back to the
node. The finding points at the line of that cut.

In `x + (MyRule.apply(x) - x).detach()` the gradient is meant to go round the rule. That gets a note, as
does an output that is detached to be the target for the rule's own input.
"""

from collections.abc import Iterator

from torchrules.diagnostics._findings._analysis.case import Case
from torchrules.diagnostics._findings._analysis.cut import Cut
from torchrules.diagnostics._findings._analysis.rules import idle_call_among, is_recorded
from torchrules.diagnostics._findings._writing.cause import Cause, Fault, Rank
from torchrules.diagnostics._findings._writing.cuts import rule_cut_faults
from torchrules.diagnostics._record.facts import RuleCall


def check(case: Case) -> Iterator[Fault]:
    return rule_cut_faults(
        case, _call_before, lambda call, _: is_recorded(call), "its output is cut from the loss"
    )


def _call_before(cut: Cut) -> RuleCall | None:
    return None if cut.value.call or cut.value.derivative else idle_call_among(cut.behind, cut)


CAUSE = Cause("rule-output-cut", "rule-bypassed", Rank.CUT_AROUND_A_RULE, __doc__, check=check)
