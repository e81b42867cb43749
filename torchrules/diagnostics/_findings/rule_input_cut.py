"""A rule is applied to a value that was cut from the graph.

When no input requires grad, `apply` makes no graph node, and the derivative never runs. The finding
points at the line where the input lost its history.

Pass the original tensor. There is no need to detach for a rule: its `forward` is not differentiated.
"""

from collections.abc import Iterator

from torchrules.diagnostics._findings._analysis.case import Case
from torchrules.diagnostics._findings._analysis.cut import Cut
from torchrules.diagnostics._findings._analysis.rules import idle_call_among, is_recorded
from torchrules.diagnostics._findings._writing.cause import Cause, Fault, Rank
from torchrules.diagnostics._findings._writing.cuts import rule_cut_faults
from torchrules.diagnostics._record.facts import RuleCall


def check(case: Case) -> Iterator[Fault]:
    return rule_cut_faults(case, _call_after, _has_constant_inputs, "its input here has no graph")


def _call_after(cut: Cut) -> RuleCall | None:
    return None if cut.value.call or cut.value.grad_off else idle_call_among(cut.lost_stretch()[1:], cut)


def _has_constant_inputs(call: RuleCall, cut: Cut) -> bool:
    return not (cut.value.call or call.grad_off or is_recorded(call))


CAUSE = Cause("rule-input-cut", "rule-bypassed", Rank.CUT_AROUND_A_RULE, __doc__, check=check)
