"""Refuse a gradient that reaches a tensor which `forward` stored, where it would have had a history without the rule.

That is its output or an input, as in a Function, and what the code of a differentiated argument stores,
such as a module's auxiliary loss. Anything else that `forward` stores is a constant, as it is in a Function.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torchrules._errors import RuleError
from torchrules._rule.primitives.deferred import refuse_if_any
from torchrules._rule.primitives.nodes import make_attach
from torchrules._rule.reading.places import Entries, changed_keys
from torchrules._rule.reading.reach import Reach
from torchrules._rule.record import Effects, Record
from torchrules._rule.watching import shield
from torchrules._rule.watching.forward import ForwardWatcher
from torchrules._structures.dtypes import is_inexact
from torchrules._torch import eager, functorch
from torchrules._torch.compiler import tracing
from torchrules._torch.containers import is_buffer_table
from torchrules._torch.probes import unobserved


def guard_stored(run: ForwardWatcher, outputs: Sequence[Tensor], effects: Effects) -> None:
    """Give each such tensor a history that raises. `outputs` are the differentiable ones, as they were returned."""
    call = run.call
    if not call.grad_enabled or call.is_transformed or call.comparison or functorch.depth() or tracing():
        return
    refusal = functools.partial(
        call.definition.error,
        run.method,
        "stored a tensor outside its results, and a gradient has reached it, which would be lost.",
        "Return that tensor from forward, and store it outside the rule. If it is a constant, detach it.",
    )
    stand_ins = [
        own
        for at, own in enumerate(run.given)
        if run.is_differentiated(at) and is_inexact(own) and id(own) not in call.callers
    ]
    left = set(map(id, effects.side_doors)) - set(map(id, run.outsiders()))
    with unobserved(), torch.enable_grad():
        own = [each for each in (*outputs, *stand_ins) if id(each) in left and not _is_tracked(each)]
        call.definition.stored.update({id(each): each for each in own})
        # A view of a stand-in, or a graph that leads to one, may be stored.
        for each in filter(_is_tracked, stand_ins):
            each.register_hook(functools.partial(_refuse, refusal))
        # An edge to anything but a leaf could make a cycle with this call, or lead into a graph that is freed.
        leaves = [each for each in call.leaves or run.tensors if each.is_leaf and each.requires_grad]
        effects.guarded = list(
            {id(each): each for each in (*own, *_stored_by_arguments(run, effects))}.values()
        )
        for each in effects.guarded:
            _attach((refusal, each), torch.zeros((), device="cpu", requires_grad=True), *leaves)


def refuse_hooks_on_stored(call: Record) -> None:
    """Raise if the caller waits for the gradient of a tensor that `forward` stored, which the derivative bypasses."""
    if any(each.retains_grad or eager.hook_tables(each) for each in call.outcome.effects.guarded):
        raise call.definition.error(
            call.definition.forward,
            "stored a tensor outside its results, whose hook or retained gradient would get nothing.",
            "End the rule at that tensor, so that it is an output, or run this part without the rule.",
        )


def _is_tracked(tensor: Tensor) -> bool:
    """Whether autograd follows it. A view that was made with grad mode off only claims so."""
    return tensor.requires_grad and not (tensor.is_leaf and eager.view_base(tensor) is not None)


def _stored_by_arguments(run: ForwardWatcher, effects: Effects) -> list[Tensor]:
    """What varies with the inputs and outlives the run, unless it is state, or the rule's own code stored it."""
    definition, structures = run.call.definition, run.call.structures()
    if not (effects.cached and structures):
        return []
    is_trained = any(not set(run.wanted).isdisjoint(slot.indices) for slot in structures)
    if not (is_trained or definition.reach_of_derivatives(definition.reach(), ()).may_differentiate):
        return []
    spared = Reach((), frozenset(), [*_stored_on_purpose(run), *run.given, *run.outsiders()]).tensors
    ids = set(map(id, spared))
    return [each for each in effects.cached if id(each) not in ids and not _is_tracked(each)]


def _stored_on_purpose(run: ForwardWatcher) -> Iterator[Any]:
    """The new values of modules' buffers, and of the places that the rule's own code may assign to."""
    own = run.call.definition.reach()
    paths = {id(part): path for path, part in run.parts().items()}
    for change in run.changes:
        place, before, after = change
        path = paths.get(id(place.owner))
        if path is not None and isinstance(place, Entries) and place.holder is not place.owner:
            is_state = is_buffer_table(place.owner, place.holder)
            yield from (
                after.get(key) for key in changed_keys(before, after) if is_state or own.may_assign(key)
            )
        elif own.covers(change) if path is None else own.may_take(path):
            yield from place.new_values(before, after)


def _refuse(refusal: functools.partial[RuleError], gradient: Tensor | None) -> None:
    # A derivative may differentiate what its own `forward` left for it.
    if gradient is not None and not shield.running_engines:
        refuse_if_any("stored tensor", eager.dense(gradient) != 0, refusal, [])


def _forward(ctx: Any, given: tuple[functools.partial[RuleError], Tensor], *leaves: Tensor) -> Tensor:
    ctx.refusal, tensor = given
    return tensor


def _backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
    _refuse(ctx.refusal, gradient)
    return (None,) * len(ctx.needs_input_grad)


#: It sets the history of the very tensor that it is given.
_attach = make_attach("StoredByForward", None, forward=_forward, backward=_backward)
