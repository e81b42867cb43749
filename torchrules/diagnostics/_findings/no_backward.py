"""The script ran no backward pass.

The doctor learns from backward passes, so a run without one proves nothing. Check that the training loop
is reached with these arguments, and that it calls `loss.backward()`.
"""

from collections.abc import Iterator

from torchrules.diagnostics._findings._analysis.case import Case
from torchrules.diagnostics._findings._analysis.severity import Effect
from torchrules.diagnostics._findings._source.syntax import locate_stack
from torchrules.diagnostics._findings._writing.cause import Cause, Fault, Rank


def check(case: Case) -> Iterator[Fault]:
    run = case.run
    if not (run.backward_passes or run.differentiated_otherwise or run.cut_short):
        yield Fault(
            Effect.NOTHING,
            "the script ended without differentiating anything, so there was nothing to check",
            "run the doctor on code that calls backward(), torch.autograd.grad or a torch.func transform",
            None,
            [locate_stack(optimizer.born, "an optimizer is made here") for optimizer in run.optimizers[:1]],
        )


CAUSE = Cause("no-backward", "no-backward", Rank.ABSENCE, __doc__, check=check)
