"""The script ran no backward pass.

The doctor learns from backward passes, so a run without one proves nothing. Check that the training loop
is reached with these arguments, and that it calls `loss.backward()`.
"""

from torchrules.diagnostics._analysis import Analysis, Effect
from torchrules.diagnostics._writing import Cause, Fault, Faults, locate


def check(analysis: Analysis) -> Faults:
    run = analysis.run
    if not (run.backward_passes or run.differentiated_otherwise or run.cut_short or analysis.swallowed):
        yield Fault(
            Effect.NOTHING,
            "the script ended without differentiating anything, so there was nothing to check",
            "run the doctor on code that calls backward(), torch.autograd.grad or a torch.func transform",
            None,
            [locate(optimizer.born, "an optimizer is made here") for optimizer in run.optimizers[:1]],
        )


CAUSE = Cause("no-backward", "no-backward", "absence", __doc__, check=check)
