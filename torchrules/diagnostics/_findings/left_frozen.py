"""A model is frozen for another's step, and is still frozen for its own.

A GAN often freezes its discriminator while the generator steps. `requires_grad_(False)` lasts until it is
undone, so without the matching `requires_grad_(True)` the discriminator stops learning after one round.

A part that is frozen for good, and shares its loss with what is still trained, is not reported.
"""

from dataclasses import replace

from torchrules.diagnostics._analysis import Analysis, Effect, parameters
from torchrules.diagnostics._record.facts import OptimizerFacts, Pass
from torchrules.diagnostics._record.stacks import Stack
from torchrules.diagnostics._writing import Cause, Fault, Faults, Says, locate, places, wording


def check(analysis: Analysis) -> Faults:
    for optimizer in analysis.run.optimizers:
        leaves = optimizer.leaves
        others = [other for other in analysis.run.optimizers if other is not optimizer and other.steps]
        was_trainable = any(leaf.events["frozen"].site or leaf.steps["applied"] for leaf in leaves)
        if not others or not was_trainable or any(leaf.trainable for leaf in leaves):
            continue
        theirs = {stack for other in others for stack in other.applied}
        own = optimizer.applied.keys() - theirs
        if analysis.fatal and _failed_on_its_turn(analysis.fatal, optimizer, own, others):
            # The others' parameters are rightly cut off from this loss.
            yield replace(_fault(optimizer, analysis.fatal), explains=[analysis.fatal, *analysis.missing])
        elif _trains_nothing(optimizer, others) and analysis.passes:
            yield _fault(optimizer, analysis.passes[-1])
        # A forgotten unfreeze shows at the other optimizer's first turn. A later freeze only ends a phase.
        elif not any(
            each.stack in theirs and each.index < _last_applied(optimizer) for each in analysis.passes
        ):
            yield from (_fault(optimizer, during) for during in _wasted_passes(optimizer, own, analysis)[:1])


def _trains_nothing(optimizer: OptimizerFacts, others: list[OptimizerFacts]) -> bool:
    """Whether it took over from the others when its leaves were frozen already, and went on alone."""
    start = optimizer.first_step_after
    is_alone = all(other.last_step_after < start for other in others) and _last_applied(optimizer) < start
    return is_alone and optimizer.last_step_after - start > parameters.LATE_STEPS


def _failed_on_its_turn(
    fatal: Pass, optimizer: OptimizerFacts, own: set[Stack], others: list[OptimizerFacts]
) -> bool:
    """Whether the pass that had no graph was meant for this optimizer, and not for one of the others."""

    def was_just_cleared(each: OptimizerFacts) -> bool:
        return bool(each.events["cleared"]) and each.events["cleared"].last == fatal.index - 1

    if not fatal.graphless or fatal.grad_off:
        return False
    if optimizer.steps:
        return fatal.stack in own
    return was_just_cleared(optimizer) and not any(map(was_just_cleared, others))


def _wasted_passes(optimizer: OptimizerFacts, own: set[Stack], analysis: Analysis) -> list[Pass]:
    """This optimizer's own backward passes since its leaves were frozen, if it goes on stepping."""
    frozen_after = _last_applied(optimizer)
    goes_on = optimizer.last_step_after - frozen_after > parameters.LATE_STEPS
    return [each for each in analysis.passes if goes_on and each.stack in own and each.index > frozen_after]


def _last_applied(optimizer: OptimizerFacts) -> int:
    return max(leaf.steps["applied"].last for leaf in optimizer.leaves)


def _fault(optimizer: OptimizerFacts, during: Pass) -> Fault:
    backward = locate(during.stack, "still frozen in this backward pass")
    return Fault(
        Effect.NO_GRADIENT,
        Says("gets no gradient", f"frozen, and not unfrozen for {wording.step_name(optimizer)}"),
        "call requires_grad_(True) again before the forward pass that trains it",
        places.of_freezing(optimizer.leaves) or backward,
        [backward, places.of_step(optimizer)],
        optimizer.leaves,
    )


CAUSE = Cause("left-frozen", "grad-none", "optimizer turn", __doc__, check=check)
