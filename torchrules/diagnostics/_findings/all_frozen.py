"""Every parameter is frozen, so the loss has no graph.

`requires_grad_(False)` lasts until it is undone. Often a model is frozen as a whole, and the layer that
was to be trained is never unfrozen.
"""

from collections.abc import Iterator

from torchrules.diagnostics._findings._analysis.case import Case
from torchrules.diagnostics._findings._analysis.severity import Effect
from torchrules.diagnostics._findings._writing.cause import Cause, Fault, Rank
from torchrules.diagnostics._findings._writing.wording import backward_ran_at, frozen_at


def check(case: Case) -> Iterator[Fault]:
    run, fatal = case.run, case.fatal
    held = [leaf for leaf in run.leaves if (leaf.optimizers if run.optimizers else leaf.is_parameter)]
    if fatal and fatal.graphless and held and not any(leaf.trainable for leaf in held):
        yield Fault(
            Effect.FAILED,
            "the loss has no graph, because every parameter is frozen",
            "call requires_grad_(True) on what is to be trained; for evaluation use torch.no_grad()",
            frozen_at(held) or backward_ran_at(fatal),
            [backward_ran_at(fatal)],
            held,
            about=[fatal],
            explains=[fatal],
        )


CAUSE = Cause("all-frozen", "grad-none", Rank.CUT_BY_AN_OP, __doc__, check=check)
