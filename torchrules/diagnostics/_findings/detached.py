"""A value was detached on its way to the loss."""

from torchrules.diagnostics._findings._analysis.blame import Blame
from torchrules.diagnostics._findings._analysis.cut import Cut
from torchrules.diagnostics._findings._writing.cause import Cause
from torchrules.diagnostics._findings._writing.places import cut_at

_SPELLINGS = {"detach": ".detach()", "detach_": ".detach_()", "data": ".data", "data=": ".data"}


def blame(cut: Cut) -> Blame | None:
    if cut.value.op not in _SPELLINGS:
        return None
    special = _special_hint(cut)
    hint = special or f"remove {_SPELLINGS[cut.value.op]}"
    return Blame(cut_at(cut), hint, excuse=_excuse(cut), may_freeze=special is None)


def _special_hint(cut: Cut) -> str | None:
    if cut.is_inside("state_dict"):
        return "state_dict() gives detached tensors: use parameters() or named_parameters()"
    if not cut.is_stored:
        return None
    held = {leaf.shape for leaf in cut.leaves if leaf.optimizers}
    has_a_successor = any(value.leaf and value.leaf.shape in held for value in cut.lost_stretch())
    if has_a_successor or (_is_truncation(cut) and _starves_everything(cut)):
        return (
            "the optimizer holds the tensor that this replaces: change that in place, under torch.no_grad()"
        )
    return "the value was detached and stored in an earlier step: compute it again in each step, and keep its graph"


def _excuse(cut: Cut) -> str | None:
    if _is_truncation(cut) and not _starves_everything(cut):
        return "it starts a recurrence that is cut after each step, so it may be meant for the first alone"
    return "it is in eval mode, so it may be frozen on purpose" if cut.is_behind_eval_mode else None


def _starves_everything(cut: Cut) -> bool:
    """No tensor that an optimizer holds gets a gradient."""
    return not any(leaf.optimizers for leaf in cut.during.received)


def _is_truncation(cut: Cut) -> bool:
    """A state that is handed from step to step, and is detached by the same expression each time."""
    again = any(value.site is cut.site and value.epoch > cut.value.epoch for value in cut.path)
    trained_at_first = bool(cut.leaves) and all(leaf.applied for leaf in cut.leaves)
    return again and trained_at_first and not any(value.leaf for value in cut.path)


CAUSE = Cause(
    "detached",
    "grad-none",
    "The only way to the loss goes through detach() or .data.",
    """
    `.detach()` and `.data` give the same values with no history. That is reported only when a tensor that
    is being trained has no other way to any loss, so target networks and GANs are left alone.
    """,
    blame=blame,
)
