"""A hand-written update made a new tensor and left the parameter as it was."""

from collections.abc import Iterator

from torchrules.diagnostics._findings._shared.case import Case
from torchrules.diagnostics._findings._shared.cause import Cause
from torchrules.diagnostics._findings._shared.source import locate
from torchrules.diagnostics._findings._shared.wording import leaf_names, phrase
from torchrules.diagnostics._model import Finding
from torchrules.diagnostics._record.facts import Leaf, Site


def check(case: Case) -> Iterator[Finding]:
    groups: dict[Site, list[Leaf]] = {}
    for leaf in case.unclaimed(case.run.leaves):
        unmoved = leaf.receipts > 2 and leaf.comparisons and leaf.last_change is None and not leaf.zero_streak
        if leaf.update and unmoved and not _is_used_later(leaf.update, case):
            groups.setdefault(leaf.update, []).append(leaf)
    for site, leaves in groups.items():
        case.claimed.update(leaves)
        yield CAUSE.finding(
            leaf_names(leaves),
            f"{phrase(leaves, 'is never updated', 'are never updated')}: the update makes a new tensor",
            "update in place, as in `p -= lr * p.grad` under torch.no_grad()",
            locate(site, "this leaves the parameter as it was"),
        )


def _is_used_later(update: Site, case: Case) -> bool:
    """An attack or a look-ahead uses its result in another loss."""
    return any(value.site is update for during in case.passes for value in case.history(during).values)


CAUSE = Cause(
    "update-discarded",
    "not-updated",
    "A hand-written update rebinds a name and leaves the parameter unchanged.",
    """
    In `for p in params: p = p - lr * p.grad`, the new tensor goes to the loop variable and is lost.
    """,
    check=check,
)
