"""A rule is applied under no_grad or inference_mode.

With grad mode off, `apply` runs `forward` and records nothing, so the derivative never runs.

Apply the rule outside the block. A rule's `forward` is never differentiated, so it needs no `no_grad`.
"""

from torchrules.diagnostics._analysis import Analysis, Cut, rules
from torchrules.diagnostics._record.facts import RuleCall
from torchrules.diagnostics._writing import Cause, Faults, cut_faults


def check(analysis: Analysis) -> Faults:
    reason = "it is applied with grad mode off"
    return cut_faults.around_rules(
        analysis, _call_in_the_block, lambda call, _: call.grad_off is not None, reason
    )


def _call_in_the_block(cut: Cut) -> RuleCall | None:
    call = rules.idle_call_among(cut.untracked_path(), cut) if cut.value.grad_off else None
    return call if call and call.grad_off else None


CAUSE = Cause("rule-not-recorded", "rule-bypassed", "cut around a rule", __doc__, check=check)
