"""A value was detached on its way to the loss."""

from torchrules.diagnostics._findings._shared.cause import Blame, Cause
from torchrules.diagnostics._findings._shared.history import Cut
from torchrules.diagnostics._findings._shared.source import locate


def blame(cut: Cut) -> Blame | None:
    if cut.value.op not in ("detach", "detach_", "data", "data="):
        return None
    in_eval = cut.leaves and all(leaf.owner and not leaf.owner.training for leaf in cut.leaves)
    frozen = in_eval and any(leaf.owner and leaf.owner.training for leaf in cut.during.received)
    excuse = "it is in eval mode, so it may be frozen on purpose" if frozen else None
    if _is_truncation(cut):
        excuse = "it starts a recurrence that is cut after each step, so it may be meant for the first alone"
    return Blame(locate(cut.site, "the graph is cut here"), _hint(cut), excuse=excuse)


def _is_truncation(cut: Cut) -> bool:
    """A state that is handed from step to step, and is detached by the same expression each time."""
    again = any(value.site is cut.site and value.epoch > cut.value.epoch for value in cut.path)
    trained_at_first = cut.leaves and all(leaf.applied for leaf in cut.leaves)
    return bool(again and trained_at_first and not any(value.leaf for value in cut.path))


def _hint(cut: Cut) -> str:
    if cut.inside("state_dict"):
        return "state_dict() gives detached tensors: use parameters() or named_parameters()"
    if cut.is_stored:
        held = [leaf for leaf in cut.leaves if leaf.optimizers]
        if any(each.leaf and each.leaf.shape == leaf.shape for each in cut.lost_stretch() for leaf in held):
            return "the optimizer holds the tensor that this replaces: change that in place, under torch.no_grad()"
        return "the value was detached and stored in an earlier step: compute it again in each step, and keep its graph"
    spelling = ".data" if cut.value.op.startswith("data") else f".{cut.value.op}()"
    return f"remove {spelling}; to freeze what lies before it, call requires_grad_(False) on that"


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
