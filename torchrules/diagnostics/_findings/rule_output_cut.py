"""A rule's result lost its graph on the way to the loss."""

from collections.abc import Iterator

from torchrules.diagnostics._findings._shared.case import Case
from torchrules.diagnostics._findings._shared.cause import Cause
from torchrules.diagnostics._findings._shared.cuts import applied_at, cut_finding, idle_call, idle_rule_cuts
from torchrules.diagnostics._findings._shared.history import Cut
from torchrules.diagnostics._model import Finding
from torchrules.diagnostics._record.facts import RuleCall


def check(case: Case) -> Iterator[Finding]:
    for cut in case.cuts:
        call = idle_call(cut.behind, cut)
        if call and not cut.value.call and not cut.value.derivative and case.unclaimed(cut.leaves):
            yield _finding(case, call, cut)
    for call, cut in idle_rule_cuts(case):
        if any(output.tracked for output in call.outputs):
            yield _finding(case, call, cut)


def _finding(case: Case, call: RuleCall, cut: Cut) -> Finding:
    case.claimed.update(cut.leaves)
    _, blame = case.blame(cut)
    blame.message = f"{call.rule.name}'s derivative does not run: its output is cut from the loss"
    blame.related.insert(0, applied_at(call))
    return cut_finding(case, CAUSE, blame, cut, call.rule)


CAUSE = Cause(
    "rule-output-cut",
    "rule-bypassed",
    "A rule's output is cut from the graph before the loss.",
    """
    The rule made its graph node, but the value then lost its history, so no gradient comes back to the
    node. The finding points at the line of that cut.
    """,
    check=check,
)
