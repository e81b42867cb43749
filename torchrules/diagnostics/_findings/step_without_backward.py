"""An optimizer steps with no backward pass since its gradients were cleared.

`step()` skips parameters whose `.grad` is `None`, without a word. With several losses, each needs its own
`backward()`. `torch.autograd.grad` returns gradients and stores none.
"""

from torchrules.diagnostics._analysis import Analysis, Effect, parameters
from torchrules.diagnostics._record.facts import LeafFacts, OptimizerFacts
from torchrules.diagnostics._writing import Cause, Fault, Faults, Says, locate, places, wording

#: The share of all steps that must be empty, since a few batches may be skipped on purpose.
_MOST_STEPS = 0.75


def check(analysis: Analysis) -> Faults:
    if not analysis.run.backward_passes:
        return
    for optimizer in filter(_steps_without_gradients, analysis.run.optimizers):
        leaves = [leaf for leaf in optimizer.leaves if leaf.trainable]
        phase_is_over = any(leaf.steps["applied"] for leaf in leaves)
        if leaves and not phase_is_over and not _has_another_explanation(leaves):
            empty = optimizer.inspected["empty"].streak
            yield Fault(
                Effect.NOT_APPLIED,
                Says("is not updated", f"no backward pass runs before {wording.step_name(optimizer)}"),
                _hint(leaves),
                locate(optimizer.step_site, "there are no gradients to apply"),
                [places.of_clearing(optimizer)],
                leaves,
                evidence=[f"seen in the last {empty} of {optimizer.steps} optimizer steps"],
            )


def _steps_without_gradients(optimizer: OptimizerFacts) -> bool:
    enough = max(parameters.LATE_STEPS, _MOST_STEPS * optimizer.steps)
    return not optimizer.events["closure"] and optimizer.inspected["empty"].streak >= enough


def _has_another_explanation(leaves: list[LeafFacts]) -> bool:
    needs_no_gradient = any(leaf.values["changed"] for leaf in leaves)
    if needs_no_gradient or any(leaf.steps["cleared"] for leaf in leaves):
        return True
    # Unless that was `autograd.grad`, a backward pass did reach them, and was cleared.
    was_reached = any(leaf.gradients for leaf in leaves)
    return was_reached and not any(leaf.events["asked for"] for leaf in leaves)


def _hint(leaves: list[LeafFacts]) -> str:
    if any(leaf.events["asked for"] for leaf in leaves):
        return "torch.autograd.grad leaves .grad alone: assign its results to it, or call backward()"
    return "call backward() on this optimizer's loss, between zero_grad() and step()"


CAUSE = Cause("step-without-backward", "not-updated", "optimizer turn", __doc__, check=check)
