"""A rule is applied to a value that was cut from the graph.

When no input requires grad, `apply` makes no graph node, and the derivative never runs. The finding
points at the line where the input lost its history.

Pass the original tensor. There is no need to detach for a rule: its `forward` is not differentiated.
"""

from torchrules.diagnostics._analysis import Analysis, Cut, rules
from torchrules.diagnostics._record.facts import RuleCall
from torchrules.diagnostics._writing import Cause, Faults, cut_faults


def check(analysis: Analysis) -> Faults:
    return cut_faults.around_rules(analysis, _call_after, _has_constant_inputs, "its input here has no graph")


def _call_after(cut: Cut) -> RuleCall | None:
    return (
        None if cut.value.call or cut.value.grad_off else rules.idle_call_among(cut.untracked_path()[1:], cut)
    )


def _has_constant_inputs(call: RuleCall, cut: Cut) -> bool:
    return not (cut.value.call or call.grad_off or rules.is_recorded(call))


CAUSE = Cause("rule-input-cut", "rule-bypassed", "cut around a rule", __doc__, check=check)
