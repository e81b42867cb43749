"""A backward returns another dtype than its input has.

Autograd casts the gradient without a word. A wider dtype, often from NumPy, costs time and memory; a
narrower one loses precision. This is always a note.
"""

from torchrules.diagnostics._analysis import Analysis, Effect
from torchrules.diagnostics._writing import Cause, Fault, Faults, places


def check(analysis: Analysis) -> Faults:
    for rule in analysis.rules:
        if rule.events["other dtype"] and rule.whose == "user":
            expected, returned = rule.events["other dtype"].detail
            yield Fault(
                Effect.CAST,
                f"{rule.name}.backward returns {returned} for an input of {expected}",
                "compute the gradient in the input's dtype, or cast it with .to(x.dtype)",
                places.of_derivative(rule, "autograd casts this"),
                rule=rule,
                about=[rule],
            )


CAUSE = Cause("gradient-dtype", "unstable", "absence", __doc__, check=check)
