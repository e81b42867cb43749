"""A rule was applied while grad mode was off."""

from collections.abc import Iterator

from torchrules.diagnostics._findings._shared.case import Case
from torchrules.diagnostics._findings._shared.cause import Cause
from torchrules.diagnostics._findings._shared.cuts import applied_at, cut_finding, idle_call, idle_rule_cuts
from torchrules.diagnostics._findings._shared.history import Cut
from torchrules.diagnostics._model import Finding
from torchrules.diagnostics._record.facts import RuleCall


def check(case: Case) -> Iterator[Finding]:
    for cut in case.cuts:
        call = idle_call(cut.lost_stretch(), cut) if cut.value.grad_off else None
        if call and call.grad_off and case.unclaimed(cut.leaves):
            yield _finding(case, call, cut)
    for call, cut in idle_rule_cuts(case):
        if call.grad_off:
            yield _finding(case, call, cut)


def _finding(case: Case, call: RuleCall, cut: Cut) -> Finding:
    case.claimed.update(cut.leaves)
    _, blame = case.blame(cut)
    blame.message = f"{call.rule.name}'s derivative does not run: it is applied with grad mode off"
    blame.related.insert(0, applied_at(call))
    if any(leaf.owner is None or leaf.owner.training for leaf in cut.leaves):
        blame.excuse = None  # Nobody writes a derivative for a part that is meant to be frozen.
    return cut_finding(case, CAUSE, blame, cut, call.rule)


CAUSE = Cause(
    "rule-not-recorded",
    "rule-bypassed",
    "A rule is applied under no_grad or inference_mode.",
    """
    With grad mode off, `apply` runs `forward` and records nothing, so the derivative never runs.

    Apply the rule outside the block. A rule's `forward` is never differentiated, so it needs no `no_grad`.
    """,
    check=check,
)
