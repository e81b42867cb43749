"""An optimizer is cleared and stepped, with no backward pass in between."""

from collections.abc import Iterator

from torchrules.diagnostics._findings._analysis.case import Case
from torchrules.diagnostics._findings._analysis.starvation import LATE_STEPS
from torchrules.diagnostics._findings._source.locations import locate
from torchrules.diagnostics._findings._writing.cause import Cause
from torchrules.diagnostics._findings._writing.names import leaf_names, say, step_name
from torchrules.diagnostics._findings._writing.places import cleared_at
from torchrules.diagnostics._model import Finding
from torchrules.diagnostics._record.facts import Leaf, OptimizerFacts

#: The share of all steps that must be empty, since a few batches may be skipped on purpose.
_MOST_STEPS = 0.75


def check(case: Case) -> Iterator[Finding]:
    if not case.run.backward_passes:
        return
    for optimizer in filter(_steps_in_vain, case.run.optimizers):
        leaves = [leaf for leaf in case.unclaimed(optimizer.leaves) if leaf.trainable]
        if not leaves or _has_another_explanation(leaves):
            continue
        case.claimed.update(leaves)
        trained_before = any(leaf.applied for leaf in leaves)
        yield CAUSE.finding(
            leaf_names(leaves),
            f"{say(leaves, 'is not updated')}: no backward pass runs before {step_name(optimizer)}",
            _hint(leaves),
            locate(optimizer.step_site, "there are no gradients to apply"),
            cleared_at(optimizer),
            evidence=[f"seen in the last {optimizer.empty_steps} of {optimizer.steps} optimizer steps"],
            excuse="it was trained before, so its phase may be over" if trained_before else None,
        )


def _steps_in_vain(optimizer: OptimizerFacts) -> bool:
    return not optimizer.takes_closure and optimizer.empty_steps >= max(
        LATE_STEPS, _MOST_STEPS * optimizer.steps
    )


def _has_another_explanation(leaves: list[Leaf]) -> bool:
    needs_no_gradient = any(leaf.last_change and not leaf.applied for leaf in leaves)
    if needs_no_gradient or any(leaf.wiped_steps for leaf in leaves):
        return True
    # Unless that was `autograd.grad`, a backward pass did reach them, and was cleared.
    was_reached = any(leaf.last_receipt > leaf.last_applied for leaf in leaves)
    return was_reached and not any(leaf.asked for leaf in leaves)


def _hint(leaves: list[Leaf]) -> str:
    if any(leaf.asked for leaf in leaves):
        return "torch.autograd.grad leaves .grad alone: assign its results to it, or call backward()"
    return "call backward() on this optimizer's loss, between zero_grad() and step()"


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
