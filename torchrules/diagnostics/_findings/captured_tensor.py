"""A Function uses a trainable tensor that is not one of its arguments.

Nothing inside an `autograd.Function`'s `forward` is recorded. A tensor that it takes from a closure, a
global or a module's attribute gets no gradient.

Make the tensor an argument. A `torchrules.Rule` accepts modules and closures as inputs, and raises an
error for any tensor that it would lose.
"""

from torchrules.diagnostics._analysis import Blame, Cut, rules
from torchrules.diagnostics._writing import Cause, locate, places


def blame(cut: Cut) -> Blame | None:
    call = rules.custom_call(cut.value)
    if call is None or cut.source not in call.captured or call.grad_off:
        return None
    name = call.rule.name
    return Blame(
        locate(call.captured[cut.source] or cut.site, "autograd has no edge to a tensor used here"),
        f"pass the tensor to {name}.apply and return its gradient from backward",
        [places.of_call(call)],
        message=f"{name}.forward uses a tensor that is not one of its arguments",
    )


CAUSE = Cause("captured-tensor", "grad-none", "cut by a call", __doc__, blame=blame)
