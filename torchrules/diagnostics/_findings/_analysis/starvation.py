"""Which tensors were meant to get a gradient and did not. A cut alone is never a fault."""

from torchrules.diagnostics._findings._analysis.leaves import models_of
from torchrules.diagnostics._record.facts import Leaf, OptimizerFacts, Pass, Run

#: Steps without a gradient, at the end of a run, before a leaf that used to have one counts as starved.
LATE_STEPS = 3
#: A change of values this early may be only an initial clamp.
_SETTLING_PASSES = 2


def starved_leaves(run: Run, fatal: Pass | None) -> dict[Leaf, int]:
    """Each with the last backward pass before its starving began."""
    trainable = [leaf for leaf in run.leaves if leaf.trainable]
    if fatal is not None and fatal.graphless:
        return {
            leaf: fatal.index - 1 for leaf in trainable if leaf.optimizers or leaf.asked or not run.optimizers
        }
    due = _optimizers_due_to_step(run)
    return {leaf: since for leaf in trainable if (since := _starved_since(leaf, run, due)) is not None}


def _starved_since(leaf: Leaf, run: Run, due: set[OptimizerFacts]) -> int | None:
    if leaf.fed_by_hand or _moves_without_gradient(leaf, run):
        return None
    if leaf.asked and not leaf.receipts:
        return 0
    if any(optimizer.steps for optimizer in leaf.optimizers):
        if not leaf.applied:
            return 0 if leaf.dry_steps > leaf.wiped_steps else None
        # An expert or a branch may go without for a while, so the gap must be far longer than any before.
        has_dried_up = leaf.dry_steps >= LATE_STEPS and leaf.dry_steps > 2 * leaf.longest_dry
        return leaf.last_applied if has_dried_up else None
    if run.optimizers:
        return 0 if not leaf.receipts and not due.isdisjoint(leaf.optimizers) else None
    may_be_trained = leaf.is_parameter or leaf.grad_was_missing or leaf.receipts > 1
    is_missed = not leaf.receipts or run.backward_passes - leaf.last_receipt >= LATE_STEPS
    return leaf.last_receipt if may_be_trained and is_missed else None


def _optimizers_due_to_step(run: Run) -> set[OptimizerFacts]:
    """In a run with no step yet, those whose backward pass has been. Another's turn may be still to come."""
    if not run.backward_passes or any(optimizer.steps for optimizer in run.optimizers):
        return set()
    if len(run.optimizers) == 1 or not run.cut_short:
        return set(run.optimizers)
    return {optimizer for leaf in run.leaves if leaf.receipts for optimizer in leaf.optimizers}


def _moves_without_gradient(leaf: Leaf, run: Run) -> bool:
    """As a moving average does."""
    if leaf.receipts or leaf.last_change is None:
        return False
    return leaf.last_change > min(_SETTLING_PASSES, run.backward_passes - 1)


def wants_gradient_from(leaf: Leaf, during: Pass, run: Run, *, own_only: bool) -> bool:
    """Whether this pass could have fed a starved leaf. With `own_only`, its optimizer must step after it."""
    if leaf in during.received:
        return False
    if during.selective:
        is_fed = leaf.receipts and leaf.applied and not leaf.dry_steps
        return leaf in during.asked.values() and not is_fed
    if during.graphless:
        return True
    if leaf.optimizers:
        return not own_only or any(during.stack in optimizer.follows for optimizer in leaf.optimizers)
    if leaf.receipts:
        same_line = [each for each in run.passes if each.stack == during.stack]
        return any(leaf in each.received for each in same_line) and leaf not in same_line[-1].received
    return leaf.grad_was_missing or not _may_be_a_teacher(leaf, during)


def _may_be_a_teacher(leaf: Leaf, during: Pass) -> bool:
    """With no optimizer to say what is trained, a separate model that is cut off may only give targets."""
    trains_another = any(each.is_parameter or each.grad_read for each in during.received)
    return trains_another and leaf.owner is not None and leaf.owner.root not in models_of(during.received)
