"""Nothing that went into the loss requires grad."""

from collections.abc import Iterator

from torchrules.diagnostics._findings._shared.case import Case
from torchrules.diagnostics._findings._shared.cause import Cause
from torchrules.diagnostics._findings._shared.source import locate
from torchrules.diagnostics._findings._shared.wording import backward_ran_at, leaf_names
from torchrules.diagnostics._model import Finding


def check(case: Case) -> Iterator[Finding]:
    fatal = case.fatal
    if fatal is None or not fatal.graphless or case.fatal_is_explained():
        return
    held = [
        leaf for leaf in case.run.leaves if leaf.optimizers or (leaf.is_parameter and not case.run.optimizers)
    ]
    if held and not any(leaf.trainable for leaf in held):
        case.claimed.add(fatal)
        frozen = next((leaf.frozen_at for leaf in held if leaf.frozen_at), None)
        yield CAUSE.finding(
            leaf_names(held),
            "the loss has no graph, because every parameter is frozen",
            "call requires_grad_(True) on what is to be trained; for evaluation use torch.no_grad()",
            locate(frozen, "frozen here") or backward_ran_at(fatal),
            backward_ran_at(fatal),
        )


CAUSE = Cause(
    "all-frozen",
    "grad-none",
    "Every parameter is frozen, so the loss has no graph.",
    """
    `requires_grad_(False)` lasts until it is undone. Often a model is frozen as a whole, and the layer that
    was to be trained is never unfrozen.
    """,
    check=check,
)
