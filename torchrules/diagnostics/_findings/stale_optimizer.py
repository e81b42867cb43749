"""The optimizer holds tensors that the model no longer uses."""

from collections.abc import Iterator

from torchrules.diagnostics._findings._shared.case import Case
from torchrules.diagnostics._findings._shared.cause import Cause
from torchrules.diagnostics._findings._shared.orphans import orphans
from torchrules.diagnostics._findings._shared.source import locate
from torchrules.diagnostics._findings._shared.wording import leaf_names, optimizer_name, phrase
from torchrules.diagnostics._model import Finding
from torchrules.diagnostics._record.facts import user_site, user_sites


def check(case: Case) -> Iterator[Finding]:
    explained = {leaf for cut in case.cuts for leaf in cut.leaves}
    idle = [leaf for leaf in case.unclaimed(case.starved) if leaf.optimizers and leaf not in explained]
    replaced = [
        leaf
        for leaf in idle
        if not leaf.owner or not leaf.owner.calls or leaf not in leaf.owner.leaves or leaf.applied
    ]
    if not replaced:
        return
    optimizer = replaced[0].optimizers[0]
    shapes = {leaf.shape for leaf in replaced}
    found = orphans(case, {leaf.shape for leaf in replaced if not leaf.is_parameter})
    successors = [leaf for leaf in found if leaf.born_at > optimizer.born_at or leaf.shape in shapes]
    if not successors or all(
        leaf.owner
        and leaf.owner.parent
        and leaf.owner.root.calls
        and not leaf.applied
        and leaf in leaf.owner.leaves
        for leaf in replaced
    ):
        return
    case.claimed.update([*replaced, *successors])
    name, first = optimizer_name(optimizer), successors[0]
    made = locate(user_site(optimizer.born), "the optimizer is given the old parameters here")
    sites = [site for site in user_sites(first.born) if site.code.co_name != "__init__"]
    shared = {site for leaf in replaced for site in user_sites(leaf.born)}
    renewed = locate(
        next((site for site in sites if site not in shared), None), "the parameters in use are made here"
    )
    yield CAUSE.finding(
        leaf_names(successors),
        f"{phrase(successors, 'is never updated', 'are never updated')}: {name} holds other tensors",
        "make the optimizer after the model has its final parameters, or load new values into the old ones",
        (renewed if first.born_at > optimizer.born_at else None) or made,
        made,
        renewed,
    )


CAUSE = Cause(
    "stale-optimizer",
    "not-updated",
    "The optimizer holds parameters that have since been replaced.",
    """
    An optimizer keeps the tensors it was given. After a layer or the whole model is rebuilt, copied or loaded
    with `assign=True`, the gradients go to new tensors and the optimizer steps the old ones.
    """,
    check=check,
)
