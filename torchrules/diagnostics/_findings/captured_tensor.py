"""A Function uses a trainable tensor that is not one of its arguments.

Nothing inside an `autograd.Function`'s `forward` is recorded. A tensor that it takes from a closure, a
global or a module's attribute gets no gradient.

Make the tensor an argument. A `torchrules.Rule` accepts modules and closures as inputs, and raises an
error for any tensor that it would lose.
"""

from torchrules.diagnostics._findings._analysis.cut import Blame, Cut
from torchrules.diagnostics._findings._analysis.rules import custom_call
from torchrules.diagnostics._findings._source.syntax import locate
from torchrules.diagnostics._findings._writing.cause import Cause, Rank
from torchrules.diagnostics._findings._writing.wording import applied_at


def blame(cut: Cut) -> Blame | None:
    call = custom_call(cut.value)
    if call is None or cut.source not in call.captured or call.grad_off:
        return None
    name = call.rule.name
    return Blame(
        locate(call.captured[cut.source] or cut.site, "autograd has no edge to a tensor used here"),
        f"pass the tensor to {name}.apply and return its gradient from backward",
        [applied_at(call)],
        message=f"{name}.forward uses a tensor that is not one of its arguments",
    )


CAUSE = Cause("captured-tensor", "grad-none", Rank.CUT_BY_A_CALL, __doc__, blame=blame)
