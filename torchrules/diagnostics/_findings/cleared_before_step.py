"""Gradients were thrown away before the optimizer could use them."""

from collections.abc import Iterator

from torchrules.diagnostics._findings._shared.case import Case
from torchrules.diagnostics._findings._shared.cause import Cause
from torchrules.diagnostics._findings._shared.source import locate
from torchrules.diagnostics._findings._shared.starvation import LATE_STEPS
from torchrules.diagnostics._findings._shared.wording import leaf_names, optimizer_name, phrase
from torchrules.diagnostics._model import Finding
from torchrules.diagnostics._record.facts import Leaf, OptimizerFacts


def check(case: Case) -> Iterator[Finding]:
    yield from _before_a_written_update(case)
    for optimizer in case.run.optimizers:
        leaves = [leaf for leaf in case.unclaimed(optimizer.leaves) if _is_wiped(leaf, case)]
        if not leaves and not (optimizer.cleared and _discards_most(optimizer, case)):
            continue
        name = optimizer_name(optimizer)
        step = locate(optimizer.step_site, "the optimizer steps here")
        if leaves:
            case.claimed.update(leaves)
            clearing = leaves[0].cleared or optimizer.cleared
            picked = (
                clearing is not None
                and clearing.by_hand
                and any(leaf.applied and not leaf.wiped_steps for leaf in optimizer.leaves)
            )
            yield CAUSE.finding(
                leaf_names(leaves),
                f"{phrase(leaves, 'is not updated', 'are not updated')}: the gradients are cleared before {name} steps",
                "keep the order zero_grad(), backward(), step()",
                locate(clearing.site if clearing else None, "the gradients are cleared here") or step,
                step,
                severity="note" if picked else "error",
                evidence=["only these are cleared, by hand, so it may be on purpose" if picked else None],
            )
        elif optimizer.cleared:
            yield CAUSE.finding(
                [name],
                f"most backward passes are cleared before {name} steps, so gradients do not accumulate",
                "call zero_grad() only after step(), not for every batch",
                locate(optimizer.cleared.site, "this clears gradients that were never applied"),
                step,
                severity="warning",
            )


def _before_a_written_update(case: Case) -> Iterator[Finding]:
    leaves = [
        leaf
        for leaf in case.unclaimed(case.run.leaves)
        if leaf.empty_update and leaf.comparisons and leaf.last_change is None and not leaf.zero_streak
    ]
    if leaves and leaves[0].cleared:
        case.claimed.update(leaves)
        yield CAUSE.finding(
            leaf_names(leaves),
            f"{phrase(leaves, 'is not updated', 'are not updated')}: the gradients are cleared before the update",
            "clear the gradients after the update",
            locate(leaves[0].cleared.site, "the gradients are cleared here"),
            locate(leaves[0].empty_update, "this adds only zeros"),
        )


def _is_wiped(leaf: Leaf, case: Case) -> bool:
    if leaf.applied:
        return leaf.wiped_steps >= LATE_STEPS
    # Cleared between two backward passes, of which only the first reached it.
    between = leaf.receipts > 1 and leaf.dry_steps > 1 and not any(leaf in cut.leaves for cut in case.cuts)
    return leaf.wiped_steps > 0 or (between and leaf.cleared is not None and not leaf.asked)


def _discards_most(optimizer: OptimizerFacts, case: Case) -> bool:
    """The same line's gradients are applied now and then, and thrown away at least as often."""
    if (
        optimizer.takes_closure
        or len(case.run.optimizers) > 1
        or any(leaf.nonfinite_total or leaf.grad_read for leaf in optimizer.leaves)
    ):
        return False
    regular = (
        optimizer.longest_pause * (optimizer.steps + 1)
        >= case.run.backward_passes
        >= optimizer.longest_pause * optimizer.steps
    )
    return regular and any(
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
