"""A hand-written update rebinds a name and leaves the parameter unchanged.

In `for p in params: p = p - lr * p.grad`, the new tensor goes to the loop variable and is lost.
"""

from collections.abc import Iterator

from torchrules.diagnostics._findings._analysis.case import Case
from torchrules.diagnostics._findings._analysis.leaves import has_never_moved, outlasts_a_step
from torchrules.diagnostics._findings._analysis.severity import Effect
from torchrules.diagnostics._findings._source.syntax import locate
from torchrules.diagnostics._findings._writing.cause import Cause, Fault, Rank, Says, group_by


def check(case: Case) -> Iterator[Fault]:
    unmoved = [leaf for leaf in case.run.leaves if outlasts_a_step(leaf) and has_never_moved(leaf)]
    for site, leaves in group_by(unmoved, lambda leaf: leaf.events["stepped out of place"].site).items():
        # An attack or a look-ahead uses its result in another loss.
        if site is None or any(value.site is site for value in case.loss_values()):
            continue
        yield Fault(
            Effect.NOT_APPLIED,
            Says("is never updated", "the update makes a new tensor"),
            "update in place, as in `p -= lr * p.grad` under torch.no_grad()",
            locate(site, "this leaves the parameter as it was"),
            leaves=leaves,
        )


CAUSE = Cause("update-discarded", "not-updated", Rank.UPDATE, __doc__, check=check)
