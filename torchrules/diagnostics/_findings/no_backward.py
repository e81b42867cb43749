"""Nothing was differentiated."""

from collections.abc import Iterator

from torchrules.diagnostics._findings._analysis.case import Case
from torchrules.diagnostics._findings._source.locations import locate_stack
from torchrules.diagnostics._findings._writing.cause import Cause
from torchrules.diagnostics._model import Finding


def check(case: Case) -> Iterator[Finding]:
    run = case.run
    if not (run.backward_passes or run.differentiated_otherwise or run.cut_short):
        yield CAUSE.finding(
            [],
            "the script ended without differentiating anything, so there was nothing to check",
            "run the doctor on code that calls backward(), torch.autograd.grad or a torch.func transform",
            None,
            locate_stack(run.optimizers[0].born, "an optimizer is made here") if run.optimizers else None,
            severity="warning",
        )


CAUSE = Cause(
    "no-backward",
    "no-backward",
    "The script ran no backward pass.",
    """
    The doctor learns from backward passes, so a run without one proves nothing. Check that the training loop
    is reached with these arguments, and that it calls `loss.backward()`.
    """,
    check=check,
)
