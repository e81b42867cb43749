"""Values are copied into other parameters, and their history is not.

`copy.deepcopy`, `load_state_dict`, `p.data = w` and `p.data.copy_(w)` move numbers into a leaf. The
gradient stops at that leaf, and never gets to what the numbers came from.

To run a module with computed weights, use `torch.func.functional_call(module, weights, args)`.
"""

from torchrules.diagnostics._analysis import Blame, Cut
from torchrules.diagnostics._writing import Cause, locate


def blame(cut: Cut) -> Blame | None:
    if cut.is_inside("deepcopy") or cut.value.op == "__deepcopy__":
        hint = "run the original with torch.func.functional_call, or copy the gradients back to it"
        return Blame(locate(cut.site, "the gradients go to this copy"), hint)
    written = cut.first_op({"overwrite"})
    if written is None:
        return None
    return Blame(
        locate(written.site, "this copies the values and not their history"),
        "pass the computed tensors to torch.func.functional_call, or use them directly with torch.nn.functional",
        [locate(cut.site, "the graph ends here")],
    )


CAUSE = Cause("copied-values", "grad-none", "cut by a call", __doc__, blame=blame)
