"""An optimizer steps with no backward pass since its gradients were cleared.

`step()` skips parameters whose `.grad` is `None`, without a word. With several losses, each needs its own
`backward()`. `torch.autograd.grad` returns gradients and stores none.
"""

from collections.abc import Iterator

from torchrules.diagnostics._findings._analysis.case import Case
from torchrules.diagnostics._findings._analysis.leaves import LATE_STEPS
from torchrules.diagnostics._findings._analysis.severity import Effect
from torchrules.diagnostics._findings._source.syntax import locate
from torchrules.diagnostics._findings._writing.cause import Cause, Fault, Rank, Says
from torchrules.diagnostics._findings._writing.wording import cleared_at, step_name
from torchrules.diagnostics._record.facts import Leaf, OptimizerFacts

#: The share of all steps that must be empty, since a few batches may be skipped on purpose.
_MOST_STEPS = 0.75


def check(case: Case) -> Iterator[Fault]:
    if not case.run.backward_passes:
        return
    for optimizer in filter(_steps_in_vain, case.run.optimizers):
        leaves = [leaf for leaf in optimizer.leaves if leaf.trainable]
        # If it was trained before, its phase is over.
        if (
            leaves
            and not _has_another_explanation(leaves)
            and not any(leaf.steps["applied"] for leaf in leaves)
        ):
            yield Fault(
                Effect.NOT_APPLIED,
                Says("is not updated", f"no backward pass runs before {step_name(optimizer)}"),
                _hint(leaves),
                locate(optimizer.step_site, "there are no gradients to apply"),
                [cleared_at(optimizer)],
                leaves,
                evidence=[
                    f"seen in the last {optimizer.inspected['empty'].streak} of {optimizer.steps} optimizer steps"
                ],
            )


def _steps_in_vain(optimizer: OptimizerFacts) -> bool:
    return not optimizer.events["closure"] and optimizer.inspected["empty"].streak >= max(
        LATE_STEPS, _MOST_STEPS * optimizer.steps
    )


def _has_another_explanation(leaves: list[Leaf]) -> bool:
    needs_no_gradient = any(leaf.values["changed"] for leaf in leaves)
    if needs_no_gradient or any(leaf.steps["cleared"] for leaf in leaves):
        return True
    # Unless that was `autograd.grad`, a backward pass did reach them, and was cleared.
    was_reached = any(leaf.gradients for leaf in leaves)
    return was_reached and not any(leaf.events["asked for"] for leaf in leaves)


def _hint(leaves: list[Leaf]) -> str:
    if any(leaf.events["asked for"] for leaf in leaves):
        return "torch.autograd.grad leaves .grad alone: assign its results to it, or call backward()"
    return "call backward() on this optimizer's loss, between zero_grad() and step()"


CAUSE = Cause("step-without-backward", "not-updated", Rank.OPTIMIZER_TURN, __doc__, check=check)
