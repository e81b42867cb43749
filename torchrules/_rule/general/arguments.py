"""From the arguments of `apply` to a call and its flat tensors, and on to its results."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from torchrules._errors import RuleError
from torchrules._rule.general.call import Call
from torchrules._rule.guards import leftovers
from torchrules._rule.guards.captures import is_tracked
from torchrules._rule.primitives import autocast
from torchrules._rule.primitives.dispatch import bind
from torchrules._rule.primitives.watching import here
from torchrules._rule.reading.definition import Definition
from torchrules._rule.reading.slots import Slot, take, take_each
from torchrules._torch import eager, functorch


def take_arguments(definition: Definition, values: Sequence[Any]) -> tuple[list[Slot], list[Tensor]]:
    """`values` has one item for each of `definition.arguments`. Dynamo traces this."""
    tensors: list[Tensor] = []
    slots = []
    for name, value in zip(definition.arguments, values):
        if name == definition.packed_input:
            slots.append(take_each(value, name, tensors))
        elif name in definition.inputs:
            slots.append(take(value, name, tensors))
        else:
            slots.append(_take_option(value, name, tensors))
    return slots, tensors


def _take_option(value: Any, name: str, tensors: list[Tensor]) -> Slot:
    try:
        return take(value, name, tensors)
    except RuleError:  # An option need not be rebuilt. Any tensor that it hides counts as captured.
        return Slot("constant", len(tensors), len(tensors), value)


def prepare(
    definition: Definition,
    attach: Callable[..., Any],
    slots: Sequence[Slot],
    tensors: list[Tensor],
    watch: bool,
) -> tuple[Call, list[Tensor]]:
    """The call, and its tensors with those that are never differentiated detached."""
    call = Call(definition, attach, slots)
    if eager.autocast_active():
        call.autocast = autocast.state()
    tensors = list(tensors)
    if definition.options or definition.nondifferentiable:
        call.forbidden = _detach_constants(call, tensors)
    is_transformed = functorch.innermost() is not None or eager.in_dual_level()
    if call.grad_enabled and not (call.traced or is_transformed or call.has_plain_arguments):
        call.leftovers = leftovers.candidates(slots, tensors)
    if watch:
        call.watch = not call.is_closed(definition.forward)
    # Otherwise a captured tensor shows in the results, at no cost for each op.
    elif is_transformed or definition.forward.opaque or call.forbidden or call.leftovers:
        call.watch = not call.finds_no_tensor(definition.forward)
    call.watch |= definition.hands_on_plain_values
    return call, tensors


def _detach_constants(call: Call, tensors: list[Tensor]) -> list[int]:
    """Returns the indices of those that are inside an option and need a gradient."""
    definition, forbidden = call.definition, []
    for name, slot in zip(definition.arguments, call.slots):
        is_option = name in definition.options
        for index in slot.indices if is_option or name in definition.nondifferentiable else ():
            if is_option and is_tracked(tensors[index], call.grad_enabled):
                if slot.kind == "tensor":
                    raise definition.error(
                        definition.forward,
                        f"got a tensor that needs a gradient as the option `{name}`. Options get none.",
                        f"Make `{name}` a positional parameter and return its gradient, or pass {name}.detach().",
                    )
                forbidden.append(index)
            tensors[index] = tensors[index].detach()
    return forbidden


def evaluate(call: Call, tensors: list[Tensor]) -> list[Tensor]:
    """The tensors of the call's output."""
    watcher = here.watcher
    if watcher is None or watcher.inside_op:
        return bind(call, tensors)[: call.output_count]
    results: list[Tensor] = watcher.as_one_op(
        "apply", lambda *given: evaluate(call, list(given)), tensors, {}
    )
    return results
