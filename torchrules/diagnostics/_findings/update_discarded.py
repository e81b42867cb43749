"""A hand-written update rebinds a name and leaves the parameter unchanged.

In `for p in params: p = p - lr * p.grad`, the new tensor goes to the loop variable and is lost.
"""

from torchrules.diagnostics._analysis import Analysis, Effect, parameters
from torchrules.diagnostics._writing import Cause, Fault, Faults, Says, group_by, locate


def check(analysis: Analysis) -> Faults:
    unmoved = [
        leaf
        for leaf in analysis.run.leaves
        if parameters.outlasts_a_step(leaf) and parameters.has_never_moved(leaf)
    ]
    for site, leaves in group_by(unmoved, lambda leaf: leaf.events["stepped out of place"].site).items():
        # An attack or a look-ahead uses its result in another loss.
        if site is None or any(value.site is site for value in analysis.loss_values()):
            continue
        yield Fault(
            Effect.NOT_APPLIED,
            Says("is never updated", "the update makes a new tensor"),
            "update in place, as in `p -= lr * p.grad` under torch.no_grad()",
            locate(site, "this leaves the parameter as it was"),
            leaves=leaves,
        )


CAUSE = Cause("update-discarded", "not-updated", "update", __doc__, check=check)
