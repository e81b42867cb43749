"""Apply a primitive: peel off one torch.func transform at a time, down to plain autograd."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchrules._errors import RuleError
from torchrules._rule.primitives.batching import Batched
from torchrules._rule.primitives.primitive import Primitive, Seeds
from torchrules._torch import eager, functorch
from torchrules._torch.eager import copy_on_write
from torchrules._torch.functorch import step_in, step_out, unwrap_if_dead


def bind(primitive: Primitive, tensors: Sequence[Tensor]) -> list[Tensor]:
    """The primitive's results, differentiable by its own derivatives at every level."""
    tensors = list(map(unwrap_if_dead, tensors))
    transform = functorch.innermost()
    if transform is None:
        return _under_autograd(primitive, tensors)
    kind = transform.key()
    if kind == functorch.GRAD:
        return _under_grad(primitive, tensors, transform)
    if kind == functorch.VMAP:
        return _under_vmap(primitive, tensors, transform)
    if kind == functorch.JVP:
        return _under_jvp(primitive, tensors, transform)
    raise RuleError(
        f"{primitive.name} cannot run under torch.func.functionalize, which drops custom derivatives.\n"
        "Use torch.compile or torch.export, which functionalize and keep the rule."
    )


def saved_of(primitive: Primitive, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> list[Tensor]:
    """The inputs and results that the derivatives need."""
    every = [*inputs, *results]
    return [every[at].clone() if at in primitive.state else every[at] for at in primitive.kept]


def pushed_forward(primitive: Primitive, saved: Sequence[Tensor], tangents: Seeds) -> Seeds:
    """The tangents of the results, each in memory of its own."""
    found = primitive.run("jvp", partial(primitive.jvp, saved, tangents))
    # A later change in place to an output changes its tangent too, which must then be no other's.
    others = [functorch.raw(tensor) for tensor in (*saved, *tangents) if tensor is not None]
    owned = []
    for tangent in found:
        if tangent is not None:
            bare = functorch.raw(tangent)
            if any(eager.shares_storage(bare, other) for other in others):
                tangent = tangent.clone()
            others.append(bare)
        owned.append(tangent)
    return owned


def _under_autograd(primitive: Primitive, tensors: list[Tensor]) -> list[Tensor]:
    if any(map(functorch.is_legacy_batched, tensors)):
        return _under_legacy_vmap(primitive, tensors)
    enabled, primals = torch.is_grad_enabled(), tensors
    if eager.in_dual_level():
        primals = [eager.split_dual(tensor)[0] for tensor in tensors]
    wanted = [(enabled and t.requires_grad) or primal is not t for t, primal in zip(tensors, primals)]
    if tracked := any(wanted):
        primitive.will_differentiate(wanted)
    eager.set_grad_enabled(False)
    try:
        results: Any = primitive.run("forward", partial(primitive.forward, primals))
    finally:
        eager.set_grad_enabled(enabled)
    for index in primitive.unlinked:
        tensors[index] = tensors[index].detach().requires_grad_()
    return adopt(primitive, tensors, results, tracked)


def adopt(primitive: Primitive, inputs: list[Tensor], results: list[Tensor], tracked: bool) -> list[Tensor]:
    """`results` with the primitive as their history. An output acts as a copy, so it may be changed in place."""
    owned: list[Tensor] = []
    for at, result in enumerate(results):
        if at in primitive.dirty:
            owned.append(inputs[primitive.dirty[at]])
            continue
        new = result.detach()
        if eager.in_dual_level() and new.layout is torch.strided and 0 in new.stride():
            new = new.contiguous()  # Torch would give its tangent the same strides.
        for other in (*inputs, *owned) if at < primitive.output_count else ():
            if eager.shares_storage(result, other):
                if primitive.returns_views():
                    new = result
                else:
                    new = copy_on_write(new, other) if torch.is_grad_enabled() else new.clone()
                break
        owned.append(new)
    return list(primitive.attach((primitive, owned), *inputs)) if tracked else owned


def _under_grad(primitive: Primitive, tensors: list[Tensor], transform: Any) -> list[Tensor]:
    level = transform.level()
    enabled = torch.is_grad_enabled()
    is_dual = eager.in_dual_level()  # `forward_ad` inside the transform puts its tangents at this level.
    inputs, below, wanted = [], [], []
    for tensor in tensors:
        below.append(functorch.untrack(tensor, level))
        # Wrapped for this level, a tensor of an outer one is a constant.
        inputs.append(
            own := tensor if functorch.level_of(tensor) == level else functorch.track(tensor, level)
        )
        wanted.append((enabled and own.requires_grad) or (is_dual and eager.split_dual(own)[1] is not None))
    if tracked := any(wanted):
        primitive.will_differentiate(wanted)
    disable = enabled and not functorch.grad_was_enabled(transform)
    layer = step_out()
    try:
        if disable:
            torch.set_grad_enabled(False)
        results = bind(primitive, below)
        if tracked and len(results) > primitive.output_count:
            results = _with_residuals_apart(primitive, below, results)
    finally:
        if disable:
            torch.set_grad_enabled(True)
        step_in(layer)
    results = [functorch.track(result, level) for result in results]
    return (
        list(functorch.attach_at_level(primitive.attach, (primitive, results), *inputs))
        if tracked
        else results
    )


def _with_residuals_apart(primitive: Primitive, inputs: list[Tensor], results: list[Tensor]) -> list[Tensor]:
    """`results`, with a copy of each residual in an input's or output's memory, whose changes it would not count."""
    count = primitive.output_count
    visible = [functorch.raw(tensor) for tensor in (*inputs, *results[:count])]

    def is_exposed(at: int) -> bool:
        is_saved = at >= count and len(inputs) + at in primitive.kept
        return is_saved and any(eager.shares_storage(functorch.raw(results[at]), each) for each in visible)

    return [result.clone() if is_exposed(at) else result for at, result in enumerate(results)]


def _under_jvp(primitive: Primitive, tensors: list[Tensor], transform: Any) -> list[Tensor]:
    """Apply under a forward-mode transform. The tangent is computed one level down, where outer ones see it."""
    level = transform.level()
    pairs = [eager.split_dual(t) if functorch.level_of(t) == level else (t, None) for t in tensors]
    primals = [functorch.untrack(primal, level) for primal, _ in pairs]
    tangents = [None if t is None else unwrap_if_dead(functorch.untrack(t, level)) for _, t in pairs]
    wanted = [tangent is not None for tangent in tangents]
    if tracked := any(wanted):
        primitive.will_differentiate(wanted)
    enabled = eager.tangents_enabled()
    layer = step_out()
    try:
        eager.set_tangents_enabled(enabled and functorch.tangents_were_enabled(transform))
        results = bind(primitive, primals)
        found = pushed_forward(primitive, saved_of(primitive, primals, results), tangents) if tracked else ()
        found = list(map(_batched_like, found, results)) if functorch.depth() else found
    finally:
        eager.set_tangents_enabled(enabled)
        step_in(layer)
    results = [functorch.track(result, level) for result in results]
    for at, tangent in enumerate(found):
        if tangent is not None:
            results[at] = eager.make_dual(results[at], functorch.track(tangent, level))
    return results


def _batched_like(tangent: Tensor | None, result: Tensor) -> Tensor | None:
    """The tangent, with one for each example wherever the result has, as a change in place to that needs."""
    if tangent is None or functorch.batch_levels(result) <= functorch.batch_levels(tangent):
        return tangent
    return tangent + torch.zeros_like(result)


def _under_vmap(primitive: Primitive, tensors: list[Tensor], transform: Any) -> list[Tensor]:
    level = transform.level()
    bare, dims = zip(*[functorch.unbatch(tensor, level) for tensor in tensors]) if tensors else ((), ())
    if not primitive.random and dims.count(None) == len(dims):
        layer = step_out()
        try:
            return bind(primitive, tensors)
        finally:
            step_in(layer)

    def generated() -> list[Tensor]:
        batched = Batched(primitive, dims, *functorch.vmap_settings(transform))
        layer = step_out()
        try:
            results = bind(batched, bare)
        finally:
            step_in(layer)
        return [
            r if dim is None else functorch.batch(r, dim, level) for r, dim in zip(results, batched.out_dims)
        ]

    return primitive.run("vmap", generated)  # type: ignore[return-value]


def _under_legacy_vmap(primitive: Primitive, tensors: list[Tensor]) -> list[Tensor]:
    bare, dims, rebatch = functorch.unbatch_legacy(tensors)
    batched = Batched(primitive, dims, len(bare[dims.index(0)]), "error")
    results = bind(batched, bare)
    return [result if dim is None else rebatch(result) for result, dim in zip(results, batched.out_dims)]
