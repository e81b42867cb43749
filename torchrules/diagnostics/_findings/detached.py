"""A value was detached on its way to the loss."""

from torchrules.diagnostics._findings._shared.cause import Blame, Cause
from torchrules.diagnostics._findings._shared.history import Cut
from torchrules.diagnostics._findings._shared.source import locate


def blame(cut: Cut) -> Blame | None:
    if cut.value.op not in ("detach", "detach_", "data", "data="):
        return None
    spelling = ".data" if cut.value.op.startswith("data") else f".{cut.value.op}()"
    hint = f"remove {spelling}; to freeze what lies before it, call requires_grad_(False) on that"
    if cut.value.epoch < cut.during.index - 1 and cut.value.epoch < cut.path[-1].epoch:
        hint = "the value was detached and stored in an earlier step: compute it again in each step, and keep its graph"
    in_eval = cut.leaves and all(leaf.owner and not leaf.owner.training for leaf in cut.leaves)
    frozen = in_eval and any(leaf.owner and leaf.owner.training for leaf in cut.during.received)
    excuse = "it is in eval mode, so it may be frozen on purpose" if frozen else None
    return Blame(locate(cut.site, "the graph is cut here"), hint, excuse=excuse)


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
