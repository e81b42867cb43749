"""One gradient is applied twice.

That happens when two optimizers hold a parameter, when one lists it twice or steps twice, and when `backward` runs
twice from one loss.
"""

from torchrules.diagnostics._analysis import Analysis, Effect
from torchrules.diagnostics._writing import Cause, Fault, Faults, Says, locate, places, wording


def check(analysis: Analysis) -> Faults:
    for (first, second), leaves, repeats in analysis.ledger.occurrences("reapplied"):
        one, other = first.optimizer, second.optimizer
        if one is other:
            reason, made = "no backward pass runs between two steps", []
            hint = "step once for each gradient, and then clear it"
        else:
            reason = "two optimizers hold it"
            made = [locate(each.born, "this optimizer holds it") for each in (other, one) if each]
            hint = "give each parameter to one optimizer, or clear it between them"
        yield Fault(
            Effect.MISAPPLIED,
            Says("is updated twice with one gradient", reason),
            hint,
            locate(second.site, "this applies it again"),
            [locate(first.site, "it is applied here first"), *made],
            leaves,
            evidence=[wording.seen_in(len(repeats))],
        )
    for (first, second, _), leaves, repeats in analysis.ledger.occurrences("same loss"):
        yield Fault(
            Effect.MISAPPLIED,
            Says("gets the gradient of one loss twice"),
            "call backward once, or clear the gradients between the two calls",
            locate(second.site, "this adds the same gradient again"),
            [locate(first.site, "backward ran from this loss here")],
            leaves,
            evidence=[wording.seen_in(len(repeats))],
        )
    for optimizer in analysis.run.optimizers:
        if leaves := [leaf for leaf in optimizer.leaves if leaf.events["listed twice"]]:
            yield Fault(
                Effect.MISAPPLIED,
                Says(
                    "is updated twice with one gradient",
                    f"{wording.optimizer_name(optimizer)} lists it twice",
                ),
                "list each parameter once, as one module's parameters() does",
                locate(optimizer.born, "it is given twice here") or places.of_step(optimizer),
                [places.of_step(optimizer)],
                leaves,
            )


CAUSE = Cause("applied-twice", "grad-wrong", "handling", __doc__, check=check)
