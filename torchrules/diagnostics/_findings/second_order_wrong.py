"""A backward is right, and differentiating it gives a wrong result.

Values computed inside `forward`, or in NumPy, have no graph. A `backward` that uses them gives the right
gradient, and silently drops terms of the second derivative that a gradient penalty or a force needs.
Where `forward` cannot be replayed, finding that takes `--verify`.

A `torchrules.Rule` gives the right second derivative or raises an error.
"""

from torchrules.diagnostics._analysis import Analysis, Effect
from torchrules.diagnostics._writing import Cause, Fault, Faults, places


def check(analysis: Analysis) -> Faults:
    for rule in analysis.rules:
        compared = [each for each in rule.comparisons or () if each.order == 2]
        is_wrong = compared or rule.events["graph dropped"] or rule.events["intermediate unlinked"]
        if is_wrong and not rule.once_differentiable and (during := analysis.differentiated_twice(rule)):
            ran = places.of_backward(during)
            slopes = [
                f"it is {c.claimed:.3g} where finite differences give {c.measured:.3g}" for c in compared
            ]
            yield Fault(
                Effect.WRONG,
                f"the second derivative through {rule.name} is wrong",
                "save the inputs or outputs and compute backward from them with torch ops, or write a torchrules.Rule",
                places.of_derivative(rule, "part of this has no graph back to the inputs") or ran,
                [ran],
                rule=rule,
                evidence=slopes[:1],
                about=[rule],
            )


CAUSE = Cause("second-order-wrong", "grad-wrong", "value", __doc__, check=check)
