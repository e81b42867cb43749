"""Every parameter is frozen, so the loss has no graph.

`requires_grad_(False)` lasts until it is undone. Often a model is frozen as a whole, and the layer that
was to be trained is never unfrozen.
"""

from torchrules.diagnostics._analysis import Analysis, Effect
from torchrules.diagnostics._writing import Cause, Fault, Faults, places


def check(analysis: Analysis) -> Faults:
    run, fatal = analysis.run, analysis.fatal
    held = [leaf for leaf in run.leaves if (leaf.optimizers if run.optimizers else leaf.is_parameter)]
    if fatal and fatal.graphless and held and not any(leaf.trainable for leaf in held):
        yield Fault(
            Effect.FAILED,
            "the loss has no graph, because every parameter is frozen",
            "call requires_grad_(True) on what is to be trained; for evaluation use torch.no_grad()",
            places.of_freezing(held) or places.of_backward(fatal),
            [places.of_backward(fatal)],
            held,
            about=[fatal],
            explains=[fatal],
        )


CAUSE = Cause("all-frozen", "grad-none", "cut by an op", __doc__, check=check)
