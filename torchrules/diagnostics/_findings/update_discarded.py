"""A hand-written update made a new tensor and left the parameter as it was."""

from collections.abc import Iterator

from torchrules.diagnostics._findings._analysis.case import Case
from torchrules.diagnostics._findings._analysis.leaves import has_never_moved, outlasts_a_step
from torchrules.diagnostics._findings._source.locations import locate
from torchrules.diagnostics._findings._writing.cause import Cause
from torchrules.diagnostics._findings._writing.grouping import group_by
from torchrules.diagnostics._findings._writing.names import leaf_names, say
from torchrules.diagnostics._model import Finding


def check(case: Case) -> Iterator[Finding]:
    unmoved = [
        leaf for leaf in case.unclaimed(case.run.leaves) if outlasts_a_step(leaf) and has_never_moved(leaf)
    ]
    for site, leaves in group_by(unmoved, lambda leaf: leaf.update).items():
        # An attack or a look-ahead uses its result in another loss.
        if site is None or any(value.site is site for value in case.loss_values()):
            continue
        case.claimed.update(leaves)
        yield CAUSE.finding(
            leaf_names(leaves),
            f"{say(leaves, 'is never updated')}: the update makes a new tensor",
            "update in place, as in `p -= lr * p.grad` under torch.no_grad()",
            locate(site, "this leaves the parameter as it was"),
        )


CAUSE = Cause(
    "update-discarded",
    "not-updated",
    "A hand-written update rebinds a name and leaves the parameter unchanged.",
    """
    In `for p in params: p = p - lr * p.grad`, the new tensor goes to the loop variable and is lost.
    """,
    check=check,
)
