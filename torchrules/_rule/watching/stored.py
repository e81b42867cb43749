"""Refuse a gradient that reaches a tensor which `forward` stored, where it would have had a history without the rule.

That is its output or an input, as in a Function, and what the code of a differentiated argument stores,
such as a module's auxiliary loss. Anything else that `forward` stores is a constant, as it is in a Function.
"""

import dataclasses
import re
import weakref
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torchrules._errors import RuleError
from torchrules._rule.primitives.deferred import refuse_if_any
from torchrules._rule.primitives.nodes import make_attach
from torchrules._rule.reading.places import keys_of
from torchrules._rule.reading.reach import Reach
from torchrules._rule.record import Effects, Outcome, Record
from torchrules._rule.watching import shield
from torchrules._rule.watching.forward import ForwardWatcher
from torchrules._rule.watching.watcher import enclosing
from torchrules._structures.dtypes import is_inexact
from torchrules._torch import eager, functorch
from torchrules._torch.anatomy import is_thin
from torchrules._torch.autograd_graph import free_without_recursion, leaf_of
from torchrules._torch.compiler import modes_set_aside, tracing
from torchrules._torch.probes import unobserved

_LINK = "torchrules leaves"


def guard_stored(run: ForwardWatcher, outputs: Sequence[Tensor], effects: Effects) -> None:
    """Give each such tensor a history that raises. `outputs` are the differentiable ones, as they were returned."""
    call = run.call
    if not (call.grad_enabled or call.is_transformed) or call.comparison or tracing():
        return
    stand_ins = [
        own
        for at, own in enumerate(run.given)
        if run.is_differentiated(at)
        and is_inexact(own)
        and id(own) not in call.callers
        and not (call.is_transformed and own is run.tensors[at])
    ]
    outsiders = set(map(id, run.outsiders()))
    left = set(map(id, effects.side_doors)) - outsiders
    with unobserved():
        # A graph that it has left may lead to a stand-in, which must then stay a leaf.
        has_graph = any(functorch.raw(each).grad_fn for each in effects.left)
        leaves = list(filter(_has_history, stand_ins)) if has_graph and not call.is_transformed else []
        for each in leaves:
            each.register_hook(_Refusal(call))
        spared = outsiders.union(map(id, (*leaves, *filter(_has_history, outputs))))
        own = [each for each in (*outputs, *stand_ins) if id(each) not in spared]
        if call.differentiated and _runs_arguments_code(run):
            run.maybe_stored = [weakref.ref(each) for each in own if id(each) not in left]
        if not (effects.side_doors or effects.cached):
            return
        own = [each for each in own if id(each) in left]
        constants = [each for each in own if not _has_history(each)]
        call.definition.stored.update({id(each): each for each in _warm_starts(run, constants)})
        effects.guarded = list(
            {id(each): each for each in (*own, *_stored_by_arguments(run, effects))}.values()
        )
        if call.is_transformed:
            call.stored.update({id(t): (t, False) for t in effects.side_doors if functorch.is_batched(t)})
        _guard(call, effects.guarded, call.leaves or run.tensors)


def guard_survivors(
    call: Record, maybe_stored: Sequence[weakref.ref[Tensor]], inputs: Sequence[Tensor], outcome: Outcome
) -> Outcome:
    """Guard those that have outlived their run, and so were stored where no search could look."""
    if not (alive := [each for reference in maybe_stored if (each := reference()) is not None]):
        return outcome
    with unobserved():
        _guard(call, alive, call.leaves or inputs)
    guarded = [*outcome.effects.guarded, *alive]
    return outcome._replace(effects=dataclasses.replace(outcome.effects, guarded=guarded))


def _guard(call: Record, tensors: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
    if call.is_transformed:  # `guard_at_each_level` does the rest.
        call.stored.update({id(t): (t, True) for t in tensors if is_thin(type(t))})
    elif tensors:
        for each in filter(_has_history, tensors):
            each.requires_grad_(False)
        _attach_all(_Refusal(call), tensors, inputs)


def guard_at_each_level(call: Record, inputs: Sequence[Tensor]) -> None:
    """Have each transform follow what `forward` stored. A tangent cannot raise when it is used, so it is NaN."""
    layers = [layer for each in inputs for layer in functorch.layers(each)]
    dual_levels = {level for each in inputs for level in eager.tangent_levels(each)}
    batching = set().union(*map(functorch.batch_levels, inputs))
    vmaps = [level for level, _ in functorch.open_vmaps() if call.random or level in batching]
    sources = {
        level: [each for each in layers if functorch.level_of(each) == (level or -1) and each.requires_grad]
        for level in range(functorch.depth() + 1)
        if eager.is_recording(level, False)
    }
    while call.stored:
        _, (stored, is_guarded) = call.stored.popitem()
        with unobserved(), functorch.Outside() as outside:
            value, dims = eager.moved_out_of(stored), {}
            for own, level in reversed(list(enumerate(vmaps, 1))):  # For `forward` there were only the vmaps.
                value, dims[level] = functorch.unbatch(value, own)
            for level, kind in outside.climb():
                if dims.get(level) is not None:
                    value = functorch.batch(value, dims[level], level)
                elif is_guarded and kind != functorch.VMAP:
                    value = functorch.track(value, level) if level else value
                    if sources.get(level):
                        functorch.attach_at_level(_attach_all, _Refusal(call), [value], sources[level])
                    if level in dual_levels:
                        value = eager.make_dual(value, torch.full_like(value, torch.nan))
            eager.swap_contents(stored, value)


def _attach_all(refusal: "_Refusal", tensors: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
    """Give the tensors a history that leads to the inputs' leaves, so that no pass which asks for one skips it.

    An edge to anything but a leaf could make a cycle with an earlier call, or lead into a graph that is freed.
    """
    # A selective checkpoint expects the same ops in both its runs.
    with torch.enable_grad(), eager.tangents_set_to(False), modes_set_aside():
        links = [_link_to_leaves(each) for each in inputs if each.requires_grad]
        for each in tensors:
            _attach((refusal, each), *links or [torch.zeros((), device="cpu", requires_grad=True)])


def _link_to_leaves(tensor: Tensor) -> Tensor:
    """A tensor whose graph has only the leaves of this one's. Its node remembers it, to cut later walks short."""
    start: Any = tensor.grad_fn
    if start is None:
        return tensor
    links, nodes, seen = [torch.zeros((), device="cpu", requires_grad=True)], [start], {start}
    for node in nodes:
        if (link := node.metadata.get(_LINK, leaf_of(node))) is not None:
            links.append(link)
        elif not hasattr(node, "refusal"):  # What an earlier step stored would chain all the steps together.
            nodes += (earlier := {each for each, _ in node.next_functions if each is not None} - seen)
            seen |= earlier
    free_without_recursion(nodes)
    start.metadata[_LINK] = _attach((None, torch.zeros((), device="cpu")), *links)
    return start.metadata[_LINK]  # type: ignore[no-any-return]


def refuse_hooks_on_stored(call: Record) -> None:
    """Raise if the caller waits for the gradient of a tensor that `forward` stored, which the derivative bypasses."""
    if any(each.retains_grad or eager.hook_tables(each) for each in call.outcome.effects.guarded):
        raise call.definition.error(
            call.definition.forward,
            "stored a tensor outside its results, whose hook or retained gradient would get nothing.",
            "End the rule at that tensor, so that it is an output, or run this part without the rule.",
        )


def _has_history(tensor: Tensor) -> bool:
    bare = functorch.raw(tensor)
    return bare.requires_grad and not eager.only_claims_history(bare)


def _runs_arguments_code(run: ForwardWatcher) -> bool:
    """Whether a structure is trained, or may be differentiated by the derivative."""
    definition, structures = run.call.definition, run.call.structures()
    is_trained = any(not set(run.wanted).isdisjoint(slot.indices) for slot in structures)
    return is_trained or bool(
        structures and definition.reach_of_derivatives(definition.reach(), ()).may_differentiate
    )


def _stored_by_arguments(run: ForwardWatcher, effects: Effects) -> list[Tensor]:
    """What varies with the inputs and outlives the run, unless it is state, or the rule's own code stored it."""
    if not (effects.cached and _runs_arguments_code(run)):
        return []
    spared = Reach((), frozenset(), [*_stored_on_purpose(run), *run.given, *run.outsiders()]).tensors
    ids = {id(functorch.raw(each)) for each in spared}
    return [each for each in effects.cached if id(functorch.raw(each)) not in ids and not _has_history(each)]


def _warm_starts(run: ForwardWatcher, tensors: list[Tensor]) -> list[Tensor]:
    """Those of the stored outputs and inputs that are the rule's own state, and not an input's."""
    if not (tensors and _runs_arguments_code(run)):
        return tensors
    ids = set(map(id, Reach((), frozenset(), _stored_on_purpose(run, run.call.definition.options)).tensors))
    return [each for each in tensors if id(each) in ids]


def _stored_on_purpose(run: ForwardWatcher, arguments: Collection[str] = ()) -> Iterator[Any]:
    """The new values in these arguments, and where the rule's own code may assign."""
    own = run.call.definition.reach()
    paths = {id(part): path for path, part in run.parts().items()}
    for change in run.changes:
        place, before, after = change
        path = paths.get(id(place.owner))
        is_chosen = path is not None and re.split(r"[.\[]", path)[0] in arguments
        for key in keys_of(change):
            if is_chosen or own.may_write(change, key, path):
                yield from place.values_at(key, before, after)


class _Refusal:
    """Raises for a gradient that is not zero. It holds no tensor, since a stored one holds it."""

    def __init__(self, call: Record) -> None:
        self._definition = call.definition
        #: The method that applied the rule, if one did.
        self._outer = weakref.ref(outer) if (outer := enclosing()) else lambda: None

    def __call__(self, gradient: Tensor | None) -> None:
        # A derivative may differentiate what its own `forward` left for it.
        own = (run for run in shield.running_engines if run.call.definition is self._definition)
        if gradient is not None and all(run == self._outer() for run in own):  # It may be a proxy.
            refuse_if_any("stored tensor", eager.dense(gradient) != 0, self._error, [])

    def _error(self) -> RuleError:
        return self._definition.error(
            self._definition.forward,
            "stored a tensor outside its results, and a gradient has reached it, which would be lost.",
            "Return that tensor from forward, and store it outside the rule. If it is a constant, detach it.",
        )


def _forward(ctx: Any, given: tuple[_Refusal | None, Tensor], *leaves: Tensor) -> Tensor:
    ctx.refusal, tensor = given
    return tensor


def _backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
    if ctx.refusal:
        ctx.refusal(gradient)
    return (None,) * len(ctx.needs_input_grad)


#: It sets the history of the very tensor that it is given.
_attach = make_attach("StoredByForward", None, forward=_forward, backward=_backward)
