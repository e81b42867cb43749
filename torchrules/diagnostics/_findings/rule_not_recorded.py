"""A rule is applied under no_grad or inference_mode.

With grad mode off, `apply` runs `forward` and records nothing, so the derivative never runs.

Apply the rule outside the block. A rule's `forward` is never differentiated, so it needs no `no_grad`.
"""

from collections.abc import Iterator

from torchrules.diagnostics._findings._analysis.case import Case
from torchrules.diagnostics._findings._analysis.cut import Cut
from torchrules.diagnostics._findings._analysis.rules import idle_call_among
from torchrules.diagnostics._findings._writing.cause import Cause, Fault, Rank
from torchrules.diagnostics._findings._writing.cuts import rule_cut_faults
from torchrules.diagnostics._record.facts import RuleCall


def check(case: Case) -> Iterator[Fault]:
    reason = "it is applied with grad mode off"
    return rule_cut_faults(case, _call_in_the_block, lambda call, _: call.grad_off is not None, reason)


def _call_in_the_block(cut: Cut) -> RuleCall | None:
    call = idle_call_among(cut.lost_stretch(), cut) if cut.value.grad_off else None
    return call if call and call.grad_off else None


CAUSE = Cause("rule-not-recorded", "rule-bypassed", Rank.CUT_AROUND_A_RULE, __doc__, check=check)
