"""Tensors that get gradients which no optimizer applies."""

from collections.abc import Collection

from torchrules.diagnostics._findings._analysis.case import Case
from torchrules.diagnostics._findings._analysis.leaves import outlasts_a_step
from torchrules.diagnostics._record.facts import Leaf


def orphans(case: Case, plain_shapes: Collection[tuple[int, ...]] = ()) -> list[Leaf]:
    """A tensor that no module keeps is usually an input, and counts only if it lasts and has such a shape."""
    run = case.run
    # Sharded and master-weight training hands gradients from one set of tensors to another.
    hands_over = any(leaf.fed_by_hand for leaf in run.leaves)
    if hands_over or not any(optimizer.steps for optimizer in run.optimizers):
        return []
    return [
        leaf
        for leaf in filter(_wastes_its_gradient, case.unclaimed(run.leaves))
        if leaf.is_parameter or leaf.keeper or (outlasts_a_step(leaf) and leaf.shape in plain_shapes)
    ]


def _wastes_its_gradient(leaf: Leaf) -> bool:
    is_put_to_use = leaf.optimizers or leaf.asked or leaf.grad_read or leaf.last_change is not None
    return leaf.receipts > 0 and not is_put_to_use
