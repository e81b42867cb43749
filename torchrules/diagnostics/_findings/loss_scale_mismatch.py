"""Gradients are not unscaled exactly as often as they were scaled.

After `scaler.scale(loss).backward()` the gradients are thousands of times too large. `scaler.step(optimizer)` divides
them again, and skips a step that overflowed. `optimizer.step()` does neither. A loss that is not scaled, or
gradients that the script has unscaled itself, come out thousands of times too small.
"""

from torchrules.diagnostics._analysis import Analysis, Effect
from torchrules.diagnostics._analysis.ledger import Irregularity
from torchrules.diagnostics._writing import Cause, Fault, Faults, Says, locate, wording


def check(analysis: Analysis) -> Faults:
    for (backward, step), leaves, repeats in analysis.ledger.occurrences("scaled"):
        name = (step.optimizer and step.optimizer.name) or "optimizer"
        yield Fault(
            Effect.MISAPPLIED,
            Says("is updated with gradients that are still scaled"),
            f"call scaler.step({name}) in its place, and then scaler.update()",
            locate(step.site, "nothing has unscaled them"),
            [locate(backward.site, "the loss is scaled for this pass")],
            leaves,
            evidence=[wording.seen_in(len(repeats))],
        )
    too_small: tuple[tuple[Irregularity, str, str], ...] = (
        ("never scaled", "this loss is not scaled", "call scaler.scale(loss).backward() for every loss"),
        ("unscaled twice", "this has unscaled them already", "call scaler.unscale_(optimizer) in its place"),
    )
    for kind, note, hint in too_small:
        for (first, unscale, _), leaves, repeats in analysis.ledger.occurrences(kind):
            yield Fault(
                Effect.MISAPPLIED,
                Says("gets a gradient that is divided by the loss scale once too often"),
                hint,
                locate(first.site, note),
                [locate(unscale.site, "the scaler divides them here")],
                leaves,
                evidence=[wording.seen_in(len(repeats))],
            )


CAUSE = Cause("loss-scale-mismatch", "grad-wrong", "handling", __doc__, check=check)
