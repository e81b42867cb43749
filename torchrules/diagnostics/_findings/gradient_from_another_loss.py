"""A step applies a gradient that was computed for something else.

A generator's loss also fills the discriminator's `.grad`, an actor's the critic's, and an attack's the model's. If
they are cleared before that pass and not after it, their next step applies it too.

It is a note for a trunk that comes before the other optimizer's parameters, and for one pass that also gives an
input's gradient, since both may be meant to train on the two losses.
"""

from torchrules.diagnostics._analysis import Analysis, Effect, Sign
from torchrules.diagnostics._record.facts import JournalEntry, LeafFacts
from torchrules.diagnostics._writing import Cause, Fault, Faults, Says, locate, places, wording


def check(analysis: Analysis) -> Faults:
    for (source, other, step), leaves, repeats in analysis.ledger.occurrences("foreign"):
        if other.optimizer:
            is_behind = analysis.feeds(set(other.optimizer.leaves), set(leaves))
            purpose = f"the loss of {wording.optimizer_name(other.optimizer)}"
            yield _fault(
                purpose, source, step, leaves, len({each[-1] for each in repeats}), is_meant=not is_behind
            )
    for (source, following, step), leaves, repeats in analysis.ledger.occurrences("probed"):
        purpose = "a pass that is run for an input's gradient"
        yield _fault(purpose, source, step, leaves, len(repeats), is_meant=following.stack != source.stack)


def _fault(
    purpose: str,
    source: JournalEntry,
    step: JournalEntry,
    leaves: list[LeafFacts],
    steps: int,
    *,
    is_meant: bool,
) -> Fault:
    return Fault(
        Effect.DISTORTED,
        Says(f"is also updated by {purpose}"),
        "clear its gradients just before its own backward pass, or give that other pass `inputs=`",
        locate(source.site, "this leaves a gradient that nothing clears"),
        [
            locate(step.site, "it is applied here"),
            places.of_clearing(step.optimizer, "this clears the gradients too early"),
        ],
        leaves,
        evidence=[wording.seen_in(steps)],
        signs=[is_meant and Sign.SHARED],
    )


CAUSE = Cause("gradient-from-another-loss", "grad-wrong", "handling", __doc__, check=check)
