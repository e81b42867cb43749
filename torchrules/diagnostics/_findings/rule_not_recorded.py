"""A rule was applied while grad mode was off."""

from collections.abc import Iterator

from torchrules.diagnostics._findings._analysis.case import Case
from torchrules.diagnostics._findings._analysis.cut import Cut
from torchrules.diagnostics._findings._analysis.leaves import is_in_eval_mode
from torchrules.diagnostics._findings._analysis.rules import idle_call_among
from torchrules.diagnostics._findings._writing.cause import Cause
from torchrules.diagnostics._findings._writing.cuts import cut_finding
from torchrules.diagnostics._findings._writing.rule_cuts import blame_for_call, stopped_calls
from torchrules.diagnostics._model import Finding
from torchrules.diagnostics._record.facts import RuleCall


def check(case: Case) -> Iterator[Finding]:
    for call, cut in stopped_calls(case, _call_in_the_block, lambda call, _: call.grad_off is not None):
        blame = blame_for_call(case, call, cut, "it is applied with grad mode off")
        if not all(map(is_in_eval_mode, cut.leaves)):
            blame.excuse = None  # Nobody writes a derivative for a part that is meant to be frozen.
        yield cut_finding(case, CAUSE, blame, cut, call.rule)


def _call_in_the_block(cut: Cut) -> RuleCall | None:
    call = idle_call_among(cut.lost_stretch(), cut) if cut.value.grad_off else None
    return call if call and call.grad_off else None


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
