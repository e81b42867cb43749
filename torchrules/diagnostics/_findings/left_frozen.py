"""A model is frozen for another's step, and is still frozen for its own.

A GAN often freezes its discriminator while the generator steps. `requires_grad_(False)` lasts until it is
undone, so without the matching `requires_grad_(True)` the discriminator stops learning after one round.

A part that is frozen for good, and shares its loss with what is still trained, is not reported.
"""

from collections.abc import Iterator
from dataclasses import replace

from torchrules.diagnostics._findings._analysis.case import Case
from torchrules.diagnostics._findings._analysis.leaves import LATE_STEPS
from torchrules.diagnostics._findings._analysis.severity import Effect
from torchrules.diagnostics._findings._source.syntax import locate_stack
from torchrules.diagnostics._findings._writing.cause import Cause, Fault, Rank, Says
from torchrules.diagnostics._findings._writing.wording import frozen_at, step_name, steps_at
from torchrules.diagnostics._record.facts import OptimizerFacts, Pass, Stack


def check(case: Case) -> Iterator[Fault]:
    for optimizer in case.run.optimizers:
        leaves = optimizer.leaves
        others = [other for other in case.run.optimizers if other is not optimizer and other.steps]
        was_trainable = any(leaf.events["frozen"].site or leaf.steps["applied"] for leaf in leaves)
        if not others or not was_trainable or any(leaf.trainable for leaf in leaves):
            continue
        theirs = {stack for other in others for stack in other.applied}
        own = optimizer.applied.keys() - theirs
        if case.fatal and _failed_on_its_turn(case.fatal, optimizer, own, others):
            # The others' parameters are rightly cut off from this loss.
            yield replace(_fault(optimizer, case.fatal), explains=[case.fatal, *case.starved])
        # Such a slip takes effect at the first turn of another optimizer. Later, a phase has ended.
        elif not any(each.stack in theirs and each.index < _last_applied(optimizer) for each in case.passes):
            yield from (_fault(optimizer, during) for during in _in_vain(optimizer, own, case)[:1])


def _failed_on_its_turn(
    fatal: Pass, optimizer: OptimizerFacts, own: set[Stack], others: list[OptimizerFacts]
) -> bool:
    def was_just_cleared(each: OptimizerFacts) -> bool:
        return bool(each.events["cleared"]) and each.events["cleared"].last == fatal.index - 1

    if not fatal.graphless or fatal.grad_off:
        return False
    if optimizer.steps:
        return fatal.stack in own
    return was_just_cleared(optimizer) and not any(map(was_just_cleared, others))


def _in_vain(optimizer: OptimizerFacts, own: set[Stack], case: Case) -> list[Pass]:
    """The backward passes that only this optimizer ever applied, if they and its steps go on."""
    frozen_after = _last_applied(optimizer)
    goes_on = optimizer.last_step_after - frozen_after > LATE_STEPS
    return [each for each in case.passes if goes_on and each.stack in own and each.index > frozen_after]


def _last_applied(optimizer: OptimizerFacts) -> int:
    return max(leaf.steps["applied"].last for leaf in optimizer.leaves)


def _fault(optimizer: OptimizerFacts, during: Pass) -> Fault:
    backward = locate_stack(during.stack, "still frozen in this backward pass")
    return Fault(
        Effect.STARVED,
        Says("gets no gradient", f"frozen, and not unfrozen for {step_name(optimizer)}"),
        "call requires_grad_(True) again before the forward pass that trains it",
        frozen_at(optimizer.leaves) or backward,
        [backward, steps_at(optimizer)],
        optimizer.leaves,
    )


CAUSE = Cause("left-frozen", "grad-none", Rank.OPTIMIZER_TURN, __doc__, check=check)
