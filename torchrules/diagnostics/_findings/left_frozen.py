"""An optimizer's parameters were frozen for another's turn, and never unfrozen."""

from collections.abc import Iterator

from torchrules.diagnostics._findings._analysis.case import Case
from torchrules.diagnostics._findings._analysis.starvation import LATE_STEPS
from torchrules.diagnostics._findings._source.locations import locate_stack
from torchrules.diagnostics._findings._writing.cause import Cause
from torchrules.diagnostics._findings._writing.names import leaf_names, say, step_name
from torchrules.diagnostics._findings._writing.places import frozen_at, steps_at
from torchrules.diagnostics._model import Finding, Severity
from torchrules.diagnostics._record.facts import OptimizerFacts, Pass, Stack


def check(case: Case) -> Iterator[Finding]:
    for optimizer in case.run.optimizers:
        leaves = optimizer.leaves
        others = [other for other in case.run.optimizers if other is not optimizer and other.steps]
        was_trainable = any(leaf.frozen_at or leaf.applied for leaf in leaves)
        if not others or not was_trainable or any(leaf.trainable for leaf in leaves):
            continue
        theirs = {stack for other in others for stack in other.applied}
        own = optimizer.applied.keys() - theirs
        if case.fatal and _failed_on_its_turn(case.fatal, optimizer, own, others):
            # The others' parameters are rightly cut off from this loss.
            case.claimed.update([case.fatal, *case.starved])
            yield _finding(optimizer, case.fatal, "error")
        elif during := _trains_in_vain(optimizer, own, case):
            # The first turn of another optimizer is where such a slip takes effect.
            had_more_turns = any(
                each.stack in theirs and each.index < _last_applied(optimizer) for each in case.passes
            )
            excuse = "it was trained for a while, so its phase may be over" if had_more_turns else None
            yield _finding(optimizer, during, "warning", excuse)


def _failed_on_its_turn(
    fatal: Pass, optimizer: OptimizerFacts, own: set[Stack], others: list[OptimizerFacts]
) -> bool:
    def was_just_cleared(each: OptimizerFacts) -> bool:
        return each.cleared is not None and each.cleared.after_pass == fatal.index - 1

    if not fatal.graphless or fatal.grad_off:
        return False
    if optimizer.steps:
        return fatal.stack in own
    return was_just_cleared(optimizer) and not any(map(was_just_cleared, others))


def _trains_in_vain(optimizer: OptimizerFacts, own: set[Stack], case: Case) -> Pass | None:
    """A backward pass that only this optimizer ever applied, if it and the steps go on."""
    frozen_after = _last_applied(optimizer)
    if optimizer.last_step_after - frozen_after <= LATE_STEPS:
        return None
    return next((each for each in case.passes if each.stack in own and each.index > frozen_after), None)


def _last_applied(optimizer: OptimizerFacts) -> int:
    return max(leaf.last_applied for leaf in optimizer.leaves)


def _finding(
    optimizer: OptimizerFacts, during: Pass, severity: Severity, excuse: str | None = None
) -> Finding:
    backward = locate_stack(during.stack, "still frozen in this backward pass")
    return CAUSE.finding(
        leaf_names(optimizer.leaves),
        f"{say(optimizer.leaves, 'gets no gradient')}: frozen, and not unfrozen for {step_name(optimizer)}",
        "call requires_grad_(True) again before the forward pass that trains it",
        frozen_at(optimizer.leaves) or backward,
        backward,
        steps_at(optimizer),
        severity=severity,
        excuse=excuse,
    )


CAUSE = Cause(
    "left-frozen",
    "grad-none",
    "A model is frozen for another's step, and is still frozen for its own.",
    """
    A GAN often freezes its discriminator while the generator steps. `requires_grad_(False)` lasts until it is
    undone, so without the matching `requires_grad_(True)` the discriminator stops learning after one round.

    A part that is frozen for good, and shares its loss with what is still trained, is not reported.
    """,
    check=check,
)
