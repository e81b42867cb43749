"""An optimizer steps with a gradient, and the weights stay as they were.

bfloat16 has three digits, so a weight near 1 cannot take an update under 0.002, and float16 none under 0.0002. The
loss still falls, because the weights near zero move.

An optimizer of your own also changes nothing if its update makes a new tensor. That is an error. So is a step that
moves master copies of the weights, if those are never copied back to the model.
"""

from torchrules.diagnostics._analysis import Analysis, Effect, Sign, parameters
from torchrules.diagnostics._record.facts import LeafFacts, Movement, OptimizerFacts, count_elements
from torchrules.diagnostics._writing import Cause, Fault, Faults, Says, locate, places, wording

_ENOUGH_STEPS = 4
_ENOUGH_STEPS_OF_A_WRAPPER = 8


def check(analysis: Analysis) -> Faults:
    for optimizer in analysis.run.optimizers:
        yield from _never_copied_back(optimizer, analysis)
        movements = {leaf: each for leaf in optimizer.leaves if (each := leaf.movement) and each.pushed.size}
        stuck = [
            leaf for leaf, each in movements.items() if _is_stuck(each) and leaf.gradients["finite"].streak
        ]
        if narrow := [leaf for leaf in stuck if movements[leaf].is_narrow]:
            movement = movements[narrow[0]]
            yield Fault(
                Effect.ROUNDED,
                Says("is not updated", f"in {movement.dtype} each update rounds back to the old value"),
                "keep the parameters in float32 and compute under torch.autocast, or give the optimizer float32 copies",
                locate(optimizer.step_site, "the updates are lost here"),
                [places.of_leaf(narrow[0])],
                narrow,
                evidence=[
                    f"after {movement.steps} steps, most of the elements that were sampled had not changed at all"
                ],
                signs=[not optimizer.is_torchs and Sign.OWN_OPTIMIZER],
            )
        elif stuck and len(stuck) == len(movements) and _nothing_else_steps(stuck, optimizer):
            steps = movements[stuck[0]].steps
            if optimizer.is_torchs or steps >= _ENOUGH_STEPS_OF_A_WRAPPER:
                yield Fault(
                    Effect.NOT_APPLIED,
                    Says("is not updated", f"{wording.step_name(optimizer)} leaves the weights as they were"),
                    "raise the learning rate: the updates are lost to rounding"
                    if optimizer.is_torchs
                    else "update each parameter in place, as in p.add_(p.grad, alpha=-lr) under torch.no_grad()",
                    locate(optimizer.step_site, "this changes nothing"),
                    [locate(optimizer.born, "the optimizer is made here")],
                    [leaf for leaf in optimizer.leaves if leaf.steps["applied"]],
                    evidence=[f"after {steps} steps, none of the elements that were sampled had changed"],
                )


def _never_copied_back(optimizer: OptimizerFacts, analysis: Analysis) -> Faults:
    """The fault of an optimizer that moves copies of a model's weights, while all of the model stays as it was."""
    masters = {leaf: leaf.events["grad handed on"].detail for leaf in analysis.run.leaves if leaf.owner}
    masters = {leaf: master for leaf, master in masters.items() if master and optimizer in master.optimizers}
    given, taken = count_elements(masters), count_elements(set(masters.values()))
    if given != taken or optimizer.steps < _ENOUGH_STEPS_OF_A_WRAPPER or analysis.run.cut_short:
        return
    is_left_behind = all(
        parameters.has_never_moved(leaf) and not (leaf.events["replaced"].last or master.gradients)
        for leaf, master in masters.items()
    )
    lasting = [master for leaf, master in masters.items() if parameters.outlasts_a_step(leaf)]
    if is_left_behind and any(each.movement and each.movement.has_moved for each in lasting):
        yield Fault(
            Effect.NOT_APPLIED,
            Says(
                "is never updated", f"{wording.step_name(optimizer)} moves copies that are never copied back"
            ),
            "after each step, copy each master weight into its parameter under torch.no_grad()",
            locate(optimizer.step_site, "this moves only the copies"),
            [locate(optimizer.born, "the optimizer is given the copies here")],
            list(masters),
        )


def _is_stuck(movement: Movement) -> bool:
    return movement.steps >= _ENOUGH_STEPS and movement.moved.size is not None and not movement.has_moved


def _nothing_else_steps(leaves: list[LeafFacts], optimizer: OptimizerFacts) -> bool:
    """Whether the optimizer should move the leaves itself, unlike a wrapper around another that holds them."""
    return optimizer.is_torchs or all(leaf.optimizers == [optimizer] for leaf in leaves)


CAUSE = Cause("update-lost", "not-updated", "handling", __doc__, check=check)
