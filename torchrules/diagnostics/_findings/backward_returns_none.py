"""A backward returns None for an input that is being trained.

An `autograd.Function` may return `None` for any input, and autograd takes that as no gradient without a
word. Check the order of the results too: there is one for each argument of `forward`.

A `torchrules.Rule` raises an error in this case.
"""

from torchrules.diagnostics._findings._analysis.cut import Blame, Cut
from torchrules.diagnostics._findings._analysis.rules import custom_call
from torchrules.diagnostics._findings._writing.cause import Cause, Rank
from torchrules.diagnostics._findings._writing.wording import applied_at, argument_name, backward_returns_at


def blame(cut: Cut) -> Blame | None:
    call = custom_call(cut.value)
    if call is None or cut.source not in call.inputs or not cut.value.tracked:
        return None
    rule = call.rule
    argument = argument_name(rule, call.inputs.index(cut.source))
    if rule.is_rule:
        hint = f"remove {argument} from {rule.name}.nondifferentiable and give its derivative"
        return Blame(applied_at(call), hint, message=f"{rule.name} treats {argument} as a constant")
    return Blame(
        backward_returns_at(rule, f"None for {argument}"),
        f"return the gradient for {argument}, or stop training that tensor",
        [applied_at(call)],
        message=f"{rule.name}.backward returns None for {argument}",
    )


CAUSE = Cause("backward-returns-none", "grad-none", Rank.CUT_BY_A_CALL, __doc__, blame=blame)
