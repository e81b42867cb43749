"""A rule was applied to a value that had already lost its graph."""

from collections.abc import Iterator

from torchrules.diagnostics._findings._shared.case import Case
from torchrules.diagnostics._findings._shared.cause import Cause
from torchrules.diagnostics._findings._shared.cuts import applied_at, cut_finding, idle_call, idle_rule_cuts
from torchrules.diagnostics._findings._shared.history import Cut
from torchrules.diagnostics._model import Finding
from torchrules.diagnostics._record.facts import RuleCall


def check(case: Case) -> Iterator[Finding]:
    for cut in case.cuts:
        call = idle_call(cut.lost_stretch()[1:], cut)
        if call and not cut.value.call and case.unclaimed(cut.leaves) and not cut.value.grad_off:
            yield _finding(case, call, cut)
    for call, cut in idle_rule_cuts(case):
        if not cut.value.call and not call.grad_off and not any(output.tracked for output in call.outputs):
            yield _finding(case, call, cut)


def _finding(case: Case, call: RuleCall, cut: Cut) -> Finding:
    case.claimed.update(cut.leaves)
    _, blame = case.blame(cut)
    blame.message = f"{call.rule.name}'s derivative does not run for this call: its input has no graph"
    blame.related.insert(0, applied_at(call))
    return cut_finding(case, CAUSE, blame, cut, call.rule)


CAUSE = Cause(
    "rule-input-cut",
    "rule-bypassed",
    "A rule is applied to a value that was cut from the graph.",
    """
    When no input requires grad, `apply` makes no graph node, and the derivative never runs. The finding
    points at the line where the input lost its history.

    Pass the original tensor. There is no need to detach for a rule: its `forward` is not differentiated.
    """,
    check=check,
)
