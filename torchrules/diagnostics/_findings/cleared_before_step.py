"""Gradients were thrown away before the optimizer could use them."""

from collections.abc import Iterator

from torchrules.diagnostics._findings._analysis.case import Case
from torchrules.diagnostics._findings._analysis.leaves import has_never_moved
from torchrules.diagnostics._findings._analysis.starvation import LATE_STEPS
from torchrules.diagnostics._findings._source.locations import locate
from torchrules.diagnostics._findings._writing.cause import Cause
from torchrules.diagnostics._findings._writing.names import leaf_names, optimizer_name, say, step_name
from torchrules.diagnostics._findings._writing.places import cleared_at, steps_at
from torchrules.diagnostics._model import Finding
from torchrules.diagnostics._record.facts import Leaf, OptimizerFacts

_CLEARED = "the gradients are cleared here"


def check(case: Case) -> Iterator[Finding]:
    yield from _before_a_written_update(case)
    for optimizer in case.run.optimizers:
        if wiped := [leaf for leaf in case.unclaimed(optimizer.leaves) if _is_wiped(leaf, case)]:
            case.claimed.update(wiped)
            yield _before_every_step(optimizer, wiped)
        elif optimizer.cleared and _discards_most(optimizer, case):
            yield CAUSE.finding(
                [optimizer_name(optimizer)],
                f"most gradients are cleared before {step_name(optimizer)}, so they do not accumulate",
                "call zero_grad() only after step(), not for every batch",
                cleared_at(optimizer, "this clears gradients that were never applied"),
                steps_at(optimizer),
                severity="warning",
            )


def _before_every_step(optimizer: OptimizerFacts, wiped: list[Leaf]) -> Finding:
    clearing = wiped[0].cleared or optimizer.cleared
    others_learn = any(leaf.applied and not leaf.wiped_steps for leaf in optimizer.leaves)
    is_picked_out = clearing is not None and clearing.by_hand and others_learn
    return CAUSE.finding(
        leaf_names(wiped),
        f"{say(wiped, 'is not updated')}: the gradients are cleared before {step_name(optimizer)}",
        "keep the order zero_grad(), backward(), step()",
        locate(clearing.site if clearing else None, _CLEARED) or steps_at(optimizer),
        steps_at(optimizer),
        excuse="only these are cleared, by hand, so it may be on purpose" if is_picked_out else None,
    )


def _before_a_written_update(case: Case) -> Iterator[Finding]:
    leaves = [leaf for leaf in case.unclaimed(case.run.leaves) if leaf.empty_update and has_never_moved(leaf)]
    if leaves and leaves[0].cleared:
        case.claimed.update(leaves)
        yield CAUSE.finding(
            leaf_names(leaves),
            f"{say(leaves, 'is not updated')}: the gradients are cleared before the update",
            "clear the gradients after the update",
            locate(leaves[0].cleared.site, _CLEARED),
            locate(leaves[0].empty_update, "this adds only zeros"),
        )


def _is_wiped(leaf: Leaf, case: Case) -> bool:
    if leaf.applied:
        return leaf.wiped_steps >= LATE_STEPS
    if leaf.wiped_steps:
        return True
    # Cleared between two backward passes, of which only the first reached it.
    comes_and_goes = leaf.receipts > 1 and leaf.dry_steps > 1
    return comes_and_goes and leaf.cleared is not None and not leaf.asked and leaf not in case.cut_off


def _discards_most(optimizer: OptimizerFacts, case: Case) -> bool:
    """The same line's gradients are applied now and then, and thrown away at least as often."""
    may_pick_batches = any(leaf.nonfinite_total or leaf.grad_read for leaf in optimizer.leaves)
    if may_pick_batches or optimizer.takes_closure or len(case.run.optimizers) > 1:
        return False
    period = optimizer.longest_pause
    steps_regularly = period * optimizer.steps <= case.run.backward_passes <= period * (optimizer.steps + 1)
    return steps_regularly and any(
        1 < applied <= optimizer.discarded.get(stack, 0) for stack, applied in optimizer.applied.items()
    )


CAUSE = Cause(
    "cleared-before-step",
    "not-updated",
    "Gradients are cleared between backward and the optimizer's step.",
    """
    `zero_grad()` between `backward()` and `step()` leaves the optimizer nothing to apply. When gradients are
    accumulated over several batches, clearing them for each batch keeps only the last.
    """,
    check=check,
)
