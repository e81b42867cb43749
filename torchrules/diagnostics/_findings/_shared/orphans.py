"""Tensors that get gradients which no optimizer applies."""

from collections.abc import Collection

from torchrules.diagnostics._findings._shared.case import Case
from torchrules.diagnostics._record.facts import Leaf


def orphans(case: Case, plain_shapes: Collection[tuple[int, ...]] = ()) -> list[Leaf]:
    """A tensor that no module keeps is usually an input, and counts only if it lasts and has such a shape."""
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
        if leaf.is_parameter or leaf.keeper or (leaf.receipts > 2 and leaf.shape in plain_shapes)
    ]
