"""An optimizer is cleared and stepped, with no backward pass in between."""

from collections.abc import Iterator

from torchrules.diagnostics._findings._shared.case import Case
from torchrules.diagnostics._findings._shared.cause import Cause
from torchrules.diagnostics._findings._shared.source import locate
from torchrules.diagnostics._findings._shared.starvation import LATE_STEPS
from torchrules.diagnostics._findings._shared.wording import leaf_names, optimizer_name, phrase
from torchrules.diagnostics._model import Finding


def check(case: Case) -> Iterator[Finding]:
    for optimizer in case.run.optimizers if case.run.backward_passes else ():
        empty, steps = optimizer.empty_steps, optimizer.steps
        leaves = [leaf for leaf in case.unclaimed(optimizer.leaves) if leaf.trainable]
        # A few batches may be skipped on purpose, and some optimizers need no gradient.
        if empty < LATE_STEPS or 4 * empty < 3 * steps or optimizer.takes_closure or not leaves:
            continue
        if any(leaf.wiped_steps or (leaf.last_change and not leaf.applied) for leaf in leaves):
            continue
        asked = any(leaf.asked for leaf in leaves)
        if not asked and any(leaf.last_receipt > leaf.last_applied for leaf in leaves):
            continue  # A backward pass did reach it, and was cleared.
        case.claimed.update(leaves)
        trained_before = any(leaf.applied for leaf in leaves)
        yield CAUSE.finding(
            leaf_names(leaves),
            f"{phrase(leaves, 'is not updated', 'are not updated')}: "
            f"no backward pass runs before {optimizer_name(optimizer)} steps",
            "torch.autograd.grad leaves .grad alone: assign its results to it, or call backward()"
            if asked
            else "call backward() on this optimizer's loss, between zero_grad() and step()",
            locate(optimizer.step_site, "there are no gradients to apply"),
            locate(optimizer.cleared.site, "they were cleared here") if optimizer.cleared else None,
            severity="note" if trained_before else "error",
            evidence=[
                f"in the last {empty} of {steps} optimizer steps",
                "it was trained before, so its phase may be over" if trained_before else None,
            ],
        )


CAUSE = Cause(
    "step-without-backward",
    "not-updated",
    "An optimizer steps with no backward pass since its gradients were cleared.",
    """
    `step()` skips parameters whose `.grad` is `None`, without a word. With several losses, each needs its own
    `backward()`. `torch.autograd.grad` returns gradients and stores none.
    """,
    check=check,
)
