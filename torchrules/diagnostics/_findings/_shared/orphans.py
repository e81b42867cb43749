"""Tensors that get gradients which no optimizer applies."""

from torchrules.diagnostics._findings._shared.case import Case
from torchrules.diagnostics._record.facts import Leaf


def orphans(case: Case) -> list[Leaf]:
    run = case.run
    # Sharded and master-weight training hands gradients from one set of tensors to another.
    if not any(optimizer.steps for optimizer in run.optimizers) or any(
        leaf.fed_by_hand for leaf in run.leaves
    ):
        return []
    return [
        leaf
        for leaf in case.unclaimed(run.leaves)
        if leaf.receipts
        and not leaf.optimizers
        and not leaf.asked
        and not leaf.grad_read
        and leaf.last_change is None
        if leaf.is_parameter or leaf.keeper
    ]
