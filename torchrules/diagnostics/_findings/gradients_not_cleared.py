"""A step applies gradients that an earlier step has applied already.

`backward()` adds to `.grad`. Unless that is cleared after each step, every update holds the sum of all earlier
gradients. `zero_grad` clears only its own optimizer's or module's parameters, and does nothing without its parentheses.

A gradient that the script scales down between steps, as a momentum, is left alone. One that it has used to perturb
the weights is a note: sharpness-aware training must clear it, and adversarial training must not.
"""

from torchrules.diagnostics._analysis import Analysis, Effect, Sign
from torchrules.diagnostics._writing import Cause, Fault, Faults, Says, locate, places, wording


def check(analysis: Analysis) -> Faults:
    for (first, backward, step), leaves, repeats in analysis.ledger.occurrences("stale"):
        optimizer = step.optimizer
        clearing = (
            f"call {optimizer.name or 'optimizer'}.zero_grad()" if optimizer else "set each .grad to None"
        )
        yield Fault(
            Effect.MISAPPLIED,
            Says("is updated with the gradients of earlier steps too", "nothing clears them after a step"),
            f"{clearing} between each step and the next backward pass",
            locate(backward.site, "this adds to gradients that were applied already"),
            [
                locate(first.site, "they are used here first") if first.site is not step.site else None,
                locate(step.site, "they are applied here"),
                places.of_clearing(optimizer, "this does not clear them in time"),
            ],
            leaves,
            evidence=[wording.seen_in(len(repeats))],
            signs=[first.optimizer is None and optimizer is not None and Sign.PERTURBED],
        )


CAUSE = Cause("gradients-not-cleared", "grad-wrong", "handling", __doc__, check=check)
