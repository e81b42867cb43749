"""The only way to the loss goes through detach() or .data.

`.detach()` and `.data` give the same values with no history. That is reported only when a tensor that
is being trained has no other way to any loss, so target networks and GANs are left alone.
"""

from torchrules.diagnostics._analysis import Blame, Cut
from torchrules.diagnostics._writing import Cause, places

_SPELLINGS = {"detach": ".detach()", "detach_": ".detach_()", "data": ".data", "data=": ".data"}


def blame(cut: Cut) -> Blame | None:
    if cut.value.op not in _SPELLINGS:
        return None
    special = _special_hint(cut)
    hint = special or f"remove {_SPELLINGS[cut.value.op]}"
    return Blame(places.of_cut(cut), hint, may_freeze=special is None)


def _special_hint(cut: Cut) -> str | None:
    if cut.is_inside("state_dict"):
        return "state_dict() gives detached tensors: use parameters() or named_parameters()"
    if not cut.is_stored:
        return None
    held = {leaf.shape for leaf in cut.leaves if leaf.optimizers}
    has_a_successor = any(value.leaf and value.leaf.shape in held for value in cut.untracked_path())
    if has_a_successor or (cut.is_truncation and cut.blocks_all_training):
        return (
            "the optimizer holds the tensor that this replaces: change that in place, under torch.no_grad()"
        )
    return "the value was detached and stored in an earlier step: compute it again in each step, and keep its graph"


CAUSE = Cause("detached", "grad-none", "cut by an op", __doc__, blame=blame)
