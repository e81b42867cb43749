"""Nothing that went into the loss requires grad."""

from collections.abc import Iterator

from torchrules.diagnostics._findings._analysis.case import Case
from torchrules.diagnostics._findings._writing.cause import Cause
from torchrules.diagnostics._findings._writing.names import leaf_names
from torchrules.diagnostics._findings._writing.places import backward_ran_at, frozen_at
from torchrules.diagnostics._model import Finding


def check(case: Case) -> Iterator[Finding]:
    run, fatal = case.run, case.unexplained_fatal()
    if fatal is None or not fatal.graphless:
        return
    held = [leaf for leaf in run.leaves if (leaf.optimizers if run.optimizers else leaf.is_parameter)]
    if held and not any(leaf.trainable for leaf in held):
        case.claimed.add(fatal)
        yield CAUSE.finding(
            leaf_names(held),
            "the loss has no graph, because every parameter is frozen",
            "call requires_grad_(True) on what is to be trained; for evaluation use torch.no_grad()",
            frozen_at(held) or backward_ran_at(fatal),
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
