"""Gradients are cleared between backward and the optimizer's step.

`zero_grad()` between `backward()` and `step()` leaves the optimizer nothing to apply. When gradients are
accumulated over several batches, clearing them for each batch keeps only the last. A flat buffer whose `.grad` is set
to `None` no longer shares it with the parameters.
"""

from torchrules.diagnostics._analysis import Analysis, Effect, Sign, parameters
from torchrules.diagnostics._record.facts import LeafFacts, OptimizerFacts
from torchrules.diagnostics._record.schedule import FIRST_STEPS
from torchrules.diagnostics._writing import Cause, Fault, Faults, Says, locate, places, wording

_CLEARED = "the gradients are cleared here"
#: Fewer may be a run of batches that the script skips on purpose.
_STEPS_AT_A_NEW_PACE = 8


def check(analysis: Analysis) -> Faults:
    if leaves := list(filter(_is_updated_from_nothing, analysis.run.leaves)):
        yield Fault(
            Effect.NOT_APPLIED,
            Says("is not updated", "the gradients are cleared before the update"),
            "clear the gradients after the update",
            locate(leaves[0].events["grad cleared"].site, _CLEARED),
            [locate(leaves[0].events["stepped in place"].site, "this adds only zeros")],
            leaves,
        )
    for optimizer in analysis.run.optimizers:
        if cleared := [leaf for leaf in optimizer.leaves if _is_cleared_too_early(leaf, optimizer, analysis)]:
            first = cleared[0]
            clearing = first.steps["cleared"] or first.events["grad cleared"] or optimizer.events["cleared"]
            others_learn = any(leaf.steps["applied"].streak for leaf in optimizer.leaves)
            yield Fault(
                Effect.NOT_APPLIED,
                Says("is not updated", f"the gradients are cleared before {wording.step_name(optimizer)}"),
                "keep the order zero_grad(), backward(), step()",
                locate(clearing.site, _CLEARED) or places.of_step(optimizer),
                [places.of_step(optimizer)],
                cleared,
                signs=[clearing.detail and others_learn and Sign.PICKED_OUT],
            )
        elif fed := _fed_but_not_stepped(optimizer, analysis):
            yield Fault(
                Effect.NOT_APPLIED,
                Says(
                    "is not updated",
                    f"{wording.step_name(optimizer)} has lost the gradient that it shared with them",
                ),
                "call zero_grad(set_to_none=False), or assign its .grad again before each step",
                places.of_clearing(optimizer, "this sets .grad to None, and nothing assigns it again"),
                [places.of_step(optimizer)],
                fed,
            )
        elif optimizer.events["cleared"] and _discards_most(optimizer, analysis):
            yield Fault(
                Effect.WEAKENED,
                f"most gradients are cleared before {wording.step_name(optimizer)}, so they do not accumulate",
                "call zero_grad() only after step(), not for every batch",
                places.of_clearing(optimizer, "this clears gradients that were never applied"),
                [places.of_step(optimizer)],
                names=[wording.optimizer_name(optimizer)],
            )


def _is_updated_from_nothing(leaf: LeafFacts) -> bool:
    """Whether the script clears the leaf's gradient just before its own update adds it."""
    cleared, stepped = leaf.events["grad cleared"], leaf.events["stepped in place"]
    is_just_before = 0 < cleared.order < stepped.order and cleared.last == stepped.last
    return is_just_before and parameters.has_never_moved(leaf)


def _is_cleared_too_early(leaf: LeafFacts, optimizer: OptimizerFacts, analysis: Analysis) -> bool:
    if leaf.steps["applied"]:
        return leaf.steps["cleared"].streak >= parameters.LATE_STEPS
    # It may be cleared between two backward passes, of which only the first reached it.
    comes_and_goes = (
        leaf.gradients.times > 1 and leaf.steps["missing"].times > 1 and not leaf.events["asked for"]
    )
    was_cleared = leaf.events["grad cleared"] or optimizer.events["cleared"]
    return bool(leaf.steps["cleared"] or (comes_and_goes and was_cleared and leaf not in analysis.cut_off))


def _fed_but_not_stepped(optimizer: OptimizerFacts, analysis: Analysis) -> list[LeafFacts]:
    """The parameters that are still fed, if the optimizer got its gradients by way of them and now finds none."""
    gaps = [leaf.steps["missing"] for leaf in optimizer.leaves]
    has_stopped = all(gap.streak >= _STEPS_AT_A_NEW_PACE and not gap.longest for gap in gaps)
    was_given = all(leaf.events["grad assigned"] and not leaf.gradients for leaf in optimizer.leaves)
    if not (gaps and has_stopped and was_given and optimizer.events["cleared"]):
        return []
    left_out = (leaf for leaf in analysis.run.leaves if leaf.is_parameter and not leaf.optimizers)
    since = max(gap.since for gap in gaps)
    return [leaf for leaf in left_out if leaf.gradients.last > since >= leaf.values["changed"].last]


def _discards_most(optimizer: OptimizerFacts, analysis: Analysis) -> bool:
    """Whether the same line's gradients are applied now and then, and thrown away at least as often."""
    may_pick_batches = any(
        leaf.gradients["nonfinite"] or leaf.events["grad read"] for leaf in optimizer.leaves
    )
    if may_pick_batches or optimizer.events["closure"] or len(_parameter_sets(analysis)) > 1:
        return False
    period = optimizer.longest_pause
    passes = analysis.run.backward_passes - optimizer.pausing_since[0]
    steps = optimizer.steps - optimizer.pausing_since[1]
    if optimizer.pausing_since[1] >= FIRST_STEPS and steps < _STEPS_AT_A_NEW_PACE:
        return False
    # An epoch's last group of batches may be short.
    steps_regularly = max(period - 1, 1) * steps <= passes <= period * (steps + 1)
    return steps_regularly and any(
        1 < applied <= optimizer.discarded.get(stack, 0) for stack, applied in optimizer.applied.items()
    )


def _parameter_sets(analysis: Analysis) -> set[frozenset[LeafFacts]]:
    """The distinct sets of leaves that the optimizers hold. A wrapper's is the same as its inner one's."""
    return {frozenset(each.leaves) for each in analysis.run.optimizers if each.leaves}


CAUSE = Cause("cleared-before-step", "not-updated", "update", __doc__, check=check)
