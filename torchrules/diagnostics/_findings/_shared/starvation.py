"""Which tensors were meant to get a gradient and did not. A cut alone is never a fault."""

from torchrules.diagnostics._record.facts import Leaf, Pass, Run

#: Steps without a gradient, at the end of a run, before a leaf that used to have one counts as starved.
LATE_STEPS = 3


def starved_leaves(run: Run, fatal: Pass | None) -> dict[Leaf, int]:
    """Each with the last backward pass before its starving began."""
    starved = {}
    any_step = any(optimizer.steps for optimizer in run.optimizers)
    fed = {optimizer for leaf in run.leaves if leaf.receipts for optimizer in leaf.optimizers}
    for leaf in run.leaves:
        if not leaf.trainable:
            continue
        if fatal is not None and fatal.graphless:
            if leaf.optimizers or not run.optimizers or leaf.asked:
                starved[leaf] = fatal.index - 1
        elif leaf.fed_by_hand or _moves_without_gradient(leaf, run):
            continue
        elif leaf.asked and not leaf.receipts:
            starved[leaf] = 0
        elif any(optimizer.steps for optimizer in leaf.optimizers):
            if not leaf.applied and leaf.dry_steps > leaf.wiped_steps:
                starved[leaf] = 0
            elif leaf.applied and leaf.dry_steps >= max(LATE_STEPS, 2 * leaf.longest_dry + 1):
                starved[leaf] = leaf.last_applied
        elif leaf.optimizers:
            # Its optimizer's turn may not have come yet.
            its_turn = len(run.optimizers) == 1 or not fed.isdisjoint(leaf.optimizers) or not run.cut_short
            if not leaf.receipts and not any_step and its_turn and run.backward_passes:
                starved[leaf] = 0
        elif not run.optimizers and (leaf.is_parameter or leaf.grad_was_missing or leaf.receipts > 1):
            absent_for = run.backward_passes - leaf.last_receipt
            if not leaf.receipts or absent_for >= LATE_STEPS:
                starved[leaf] = leaf.last_receipt
    return starved


def _moves_without_gradient(leaf: Leaf, run: Run) -> bool:
    """As a moving average does. A change in the first step alone may be only an initial clamp."""
    return (
        not leaf.receipts
        and leaf.last_change is not None
        and leaf.last_change > min(2, run.backward_passes - 1)
    )


def wants_gradient_from(leaf: Leaf, during: Pass, run: Run, *, own_only: bool) -> bool:
    if leaf in during.received:
        return False
    if during.selective:
        return leaf in during.asked.values() and (
            not leaf.receipts or not leaf.applied or bool(leaf.dry_steps)
        )
    if during.graphless:
        return True
    if leaf.optimizers:
        return not own_only or any(during.stack in optimizer.follows for optimizer in leaf.optimizers)
    if leaf.receipts:
        earlier = [each for each in run.passes if each.stack == during.stack]
        return any(leaf in each.received for each in earlier) and leaf not in earlier[-1].received
    # With no optimizer to say what is trained, a separate model that is cut off may be a teacher or a target.
    roots = {each.owner.root for each in during.received if each.owner}
    alone = not any(each.is_parameter or each.grad_read for each in during.received)
    return leaf.grad_was_missing or alone or leaf.owner is None or leaf.owner.root in roots


def is_wanted(leaf: Leaf, run: Run) -> bool:
    """Whether it is a fault for this starved leaf to be in no loss at all."""
    if leaf.optimizers:
        return True
    if leaf.asked or run.optimizers:
        return False
    trained_roots = (
        each.owner.root for each in run.leaves if each.owner and each.receipts and each.last_change
    )
    return leaf.grad_was_missing or (leaf.owner is not None and leaf.owner.root in trained_roots)
