"""A backward gave `None` for an input that needs a gradient."""

from torchrules.diagnostics._findings._shared.cause import Blame, Cause
from torchrules.diagnostics._findings._shared.cuts import applied_at
from torchrules.diagnostics._findings._shared.history import Cut
from torchrules.diagnostics._findings._shared.wording import backward_returns_at


def blame(cut: Cut) -> Blame | None:
    call = cut.value.call
    if call is None or cut.source not in call.inputs or not cut.value.tracked or call.rule.whose == "torch":
        return None
    rule, position = call.rule, call.inputs.index(cut.source)
    forward = rule.methods.get("forward")
    names = forward.co_varnames[: forward.co_argcount] if forward else ()
    names = names if rule.is_rule or "setup_context" in rule.methods else names[1:]
    argument = f"`{names[position]}`" if position < len(names) else f"argument {position + 1}"
    if rule.is_rule:
        hint = f"remove {argument} from {rule.name}.nondifferentiable and give its derivative"
        return Blame(applied_at(call), hint, message=f"{rule.name} treats {argument} as a constant")
    return Blame(
        backward_returns_at(rule, f"None for {argument}") or applied_at(call),
        f"return the gradient for {argument}, or stop training that tensor",
        [applied_at(call)],
        message=f"{rule.name}.backward returns None for {argument}",
    )


CAUSE = Cause(
    "backward-returns-none",
    "grad-none",
    "A backward returns None for an input that is being trained.",
    """
    An `autograd.Function` may return `None` for any input, and autograd takes that as no gradient without a
    word. Check the order of the results too: there is one for each argument of `forward`.

    A `torchrules.Rule` raises an error in this case.
    """,
    blame=blame,
)
