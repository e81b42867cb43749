"""A tensor or Parameter is constructed from tensors that had a graph.

`torch.tensor(...)`, `nn.Parameter(...)` and `Variable(...)` always make a new leaf. `requires_grad=True`
does not reconnect it: it only hides the error.

Assemble matrices with `torch.stack`, and change dtype or device with `.to(...)`.
"""

from torchrules.diagnostics._analysis import Blame, Cut
from torchrules.diagnostics._writing import Cause, locate

_CONSTRUCTORS = frozenset({"tensor", "as_tensor", "asarray", "new_tensor", "Parameter", "Variable"})


def blame(cut: Cut) -> Blame | None:
    if cut.value.op not in _CONSTRUCTORS:
        return None
    hint = "use the tensor as it is, and join several with torch.stack or torch.cat"
    if cut.value.op == "Parameter":
        hint = "use the computed tensor directly, through torch.nn.functional or torch.func.functional_call"
    return Blame(locate(cut.site, "this copies the values and starts a new graph"), hint)


CAUSE = Cause("rebuilt-tensor", "grad-none", "cut by an op", __doc__, blame=blame)
