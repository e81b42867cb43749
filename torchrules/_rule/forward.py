"""Run the user's `forward`, and read what it returned."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchrules._rule.autocast import Precision, state_for
from torchrules._rule.markers import Kept
from torchrules._rule.reading.definition import Method
from torchrules._rule.reading.mistakes import check_residuals
from torchrules._rule.reading.proof import Does
from torchrules._rule.reading.slots import Slot, describe, layout_holds_real_numbers, take, take_each
from torchrules._rule.record import NO_EFFECTS, ONE_TENSOR, Outcome, Record
from torchrules._rule.watching.forward import ForwardWatcher
from torchrules._rule.watching.run import Run
from torchrules._structures.layout import Constant
from torchrules._torch.functorch import outlived_its_transform


def compute(call: Record, inputs: Sequence[Tensor]) -> tuple[list[Tensor], Outcome]:
    """The tensors that `forward` gives for these, and how they fit together."""
    return examine(*invoke(call, call.definition.forward, inputs))


def invoke(call: Record, method: Method, inputs: Sequence[Tensor], *leading: Any) -> tuple[Run, Any]:
    """Run a method that takes `forward`'s arguments after `leading`."""
    is_closed = call.is_closed(method) and (not call.autocast or call.has_known_precision(inputs))
    kind = Run if is_closed else ForwardWatcher
    run = kind(call, method, inputs, range(len(inputs)), call.tracked)
    args, kwargs = call.definition.spread([run.argument(slot, run.given) for slot in call.slots])
    return run, run.run(call.autocast, [*leading, *args], kwargs)


def examine(run: Run, returned: Any) -> tuple[list[Tensor], Outcome]:
    """The tensors in what `forward` returned, with all that was seen of the run."""
    call = run.call
    results, outcome = split(call, returned, run.method)
    if not isinstance(run, ForwardWatcher):
        if call.autocast:
            outcome = outcome._replace(precision=Precision(state_for(call.autocast, [*run.given, *results])))
        if outcome is ONE_TENSOR:
            return results, outcome
        left_torch, plain = run.method.proof().does is Does.NUMBERS, None
    else:
        results = run.finish(results)
        if call.leftovers:
            call.unlinked = [index for index in call.leftovers if not run.has_read(index)]
        effects, leaves_numbers = run.effects()
        left_torch = run.left_torch
        plain = "a Python or NumPy value that forward left outside its results" if leaves_numbers else None
        precision = run.precision(results)
        if effects is not NO_EFFECTS or run.communicates or any(precision):
            outcome = outcome._replace(precision=precision, communicates=run.communicates, effects=effects)
    plain = (left_torch and plain_residual(call, outcome)) or plain
    if plain or outcome.effects.side_doors:
        return [*results, new_ticket(0)], outcome._replace(plain=plain, has_ticket=True)
    return results, outcome


def new_ticket(number: int) -> Tensor:
    return torch.full((), number, dtype=torch.float64, device="cpu")


def split(call: Record, returned: Any, method: Method) -> tuple[list[Tensor], Outcome]:
    """The output's tensors, then those of the residuals that a derivative asks for."""
    definition = call.definition
    if isinstance(returned, Tensor) and not definition.residuals:
        return [returned], ONE_TENSOR
    kept = returned if isinstance(returned, Kept) else Kept(returned, {})
    tensors: list[Tensor] = []
    slot = (take_each if type(kept.out) is tuple else take)(kept.out, "out", tensors, ties=False)
    if not tensors:
        raise definition.error(
            method,
            f"returned no tensor: its result is {describe(kept.out)}.",
            "Return a tensor, or a structure of them. torch.as_tensor makes one from an array or a number.",
        )
    if method is definition.forward and (kept.residuals or definition.residuals):
        check_residuals(definition, kept.residuals)
    wanted = [name for name in definition.residuals if name in kept.residuals]
    residuals = tuple((name, take(kept.residuals[name], name, tensors)) for name in wanted)
    for name, part in residuals:
        if part.kind == "structure" and any(outlived_its_transform(tensors[at]) for at in part.indices):
            raise definition.error(
                method,
                f"keeps `{name}`, which holds the graph of a pullback. Residuals lose their history.",
                "Call vjp in the derivative instead.",
            )
    return tensors, Outcome(slot, residuals, constants=kept.constants)


def plain_residual(call: Record, outcome: Outcome) -> str | None:
    """Names the first thing that a derivative asks for which holds real numbers outside any tensor."""

    def is_plain(slot: Slot) -> bool:
        if slot.kind == "tuple":
            return any(map(is_plain, slot.rest))
        if slot.kind == "constant":
            values = slot.rest if isinstance(slot.rest, tuple) else (slot.rest,)
            is_given = any(slot.rest is own.rest for own in call.slots)
            return not is_given and any(layout_holds_real_numbers(Constant("", value)) for value in values)
        return slot.kind == "structure" and layout_holds_real_numbers(slot.rest.root)

    asked = [*outcome.residuals, *([("out", outcome.out)] if "out" in call.definition.asked else [])]
    return next((f"a Python or NumPy value in `{name}`" for name, slot in asked if is_plain(slot)), None)
