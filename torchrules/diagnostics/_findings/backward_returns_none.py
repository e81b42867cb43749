"""A backward returns None for an input that is being trained.

An `autograd.Function` may return `None` for any input, and autograd takes that as no gradient without a
word. Check the order of the results too: there is one for each argument of `forward`.

A `torchrules.Rule` raises an error in this case.
"""

from torchrules.diagnostics._analysis import Blame, Cut, rules
from torchrules.diagnostics._writing import Cause, places, wording


def blame(cut: Cut) -> Blame | None:
    call = rules.custom_call(cut.value)
    if call is None or cut.source not in call.inputs or not cut.value.tracked:
        return None
    rule = call.rule
    argument = wording.argument_name(rule, call.inputs.index(cut.source))
    if rule.is_rule:
        hint = f"remove {argument} from {rule.name}.nondifferentiable and give its derivative"
        return Blame(places.of_call(call), hint, message=f"{rule.name} treats {argument} as a constant")
    return Blame(
        places.of_derivative(rule, f"None for {argument}"),
        f"return the gradient for {argument}, or stop training that tensor",
        [places.of_call(call)],
        message=f"{rule.name}.backward returns None for {argument}",
    )


CAUSE = Cause("backward-returns-none", "grad-none", "cut by a call", __doc__, blame=blame)
