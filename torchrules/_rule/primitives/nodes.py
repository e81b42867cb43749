"""The `autograd.Function` that puts a primitive into the graph."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchrules._errors import RuleError
from torchrules._events import generated_for
from torchrules._rule.primitives import hooked
from torchrules._rule.primitives.dispatch import pushed_forward, saved_of
from torchrules._rule.primitives.primitive import Primitive, Seeds
from torchrules._rule.reading.blame import without_library_frames
from torchrules._torch import eager, functorch, saved_hooks
from torchrules._torch.compiler import tracing
from torchrules._torch.frames import traced_whole_or_not_at_all
from torchrules._torch.functorch import unwrap_if_dead


class _FacadeMeta(type(torch.autograd.Function)):  # type: ignore[misc]
    """Dynamo bypasses the `apply` of any class whose metaclass is exactly autograd's."""


def make_attach(name: str, rule: type | None, **methods: Any) -> Callable[..., Any]:
    """The function `attach((primitive, results), *inputs)`, which gives results a node called `<name>Backward`."""
    methods = {"forward": _adopt, "backward": _backward, "jvp": _jvp, **methods}
    return eager.node_maker(
        name, {**{key: staticmethod(method) for key, method in methods.items()}, **generated_for(rule)}
    )


def make_facade(rule: type, apply: Callable[..., Any]) -> type[torch.autograd.Function]:
    """The `autograd.Function` that `MyRule.function` is."""
    names = {"__module__": rule.__module__, "__qualname__": f"{rule.__qualname__}.function"}
    members = {"apply": staticmethod(apply), **names, **generated_for(rule)}
    return _FacadeMeta(rule.__name__, (torch.autograd.Function,), members)


def pulled_back(
    primitive: Primitive, saved: Any, cotangents: Seeds, needs: tuple[bool, ...]
) -> tuple[Any, ...]:
    """What a node's backward returns."""
    if cotangents[0] is None and all(cotangent is None for cotangent in cotangents):
        return (None,) * (len(needs) + 1)
    if torch.is_grad_enabled() and not all(needs):
        saved = [_as_frozen_then(each, at, needs) for at, each in zip(primitive.kept, saved)]
    saved = list(map(unwrap_if_dead, saved))
    cotangents = [None if tensor is None else unwrap_if_dead(tensor) for tensor in cotangents]
    try:
        return None, *primitive.run("vjp", partial(primitive.vjp, saved, cotangents, needs))
    except Exception as error:
        raise without_library_frames(error) from error.__cause__


def _as_frozen_then(tensor: Tensor, at: int, needs: tuple[bool, ...]) -> Tensor:
    """A weight that has been unfrozen since `forward` stays a constant to a higher derivative, as in torch's ops."""
    is_thawed = (
        at < len(needs) and not needs[at] and tensor.requires_grad and functorch.level_of(tensor) == -1
    )
    return tensor.detach() if is_thawed and not eager.tangent_levels(tensor) else tensor


def _adopt(ctx: Any, done: tuple[Primitive, list[Tensor]], *inputs: Tensor) -> tuple[Tensor, ...]:
    ctx.primitive, results = done
    saved = saved_of(ctx.primitive, inputs, results)
    ctx.set_materialize_grads(False)  # A zero cotangent times a NaN partial would be NaN.
    # A checkpoint pairs the tensors of its two runs by position. A cache filled in the first would shift them all.
    apart = ctx.primitive.incidental(inputs, saved_hooks.is_checkpointing())
    ctx.held = (
        {place: saved[place] for place, at in enumerate(ctx.primitive.kept) if at in apart} if apart else {}
    )
    ctx.save_for_backward(
        *([None if place in ctx.held else each for place, each in enumerate(saved)] if apart else saved)
    )
    # A transform's wrapper counts changes apart from its tensor, which may be changed before a pullback is called.
    ctx.versions = eager.versions(ctx.to_save) if functorch.depth() and not tracing() else None
    dirty = [results[at] for at in ctx.primitive.dirty]
    if saved_hooks.top_hooks():
        hooked.note_saved(ctx, dirty)  # Autograd has yet to count their changes.
    if dirty:
        ctx.mark_dirty(*dirty)
    if eager.in_dual_level():
        ctx.save_for_forward(*saved)
    return tuple(results)


@traced_whole_or_not_at_all
def _backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Any, ...]:
    saved = ctx.saved_tensors
    if hooked.versions:
        hooked.check_saved(ctx.primitive.name, saved)
    if ctx.versions and ctx.versions != eager.versions(saved):
        raise RuleError(
            f"The derivative of {ctx.primitive.name} needs a tensor that has been changed in place since forward ran.\n"
            "Call the pullback before that change, or give the transform a clone."
        )
    if ctx.held:
        saved = [ctx.held.get(place, each) for place, each in enumerate(saved)]
    return pulled_back(
        ctx.primitive, hooked.with_own_weights(ctx, saved), cotangents, ctx.needs_input_grad[1:]
    )


def _jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
    # Autograd switches tangents off here. With them on, a derivative's own Functions can be told from `no_grad`.
    eager.set_tangents_enabled(True)
    try:
        saved = [eager.split_dual(tensor)[0] for tensor in ctx.saved_tensors]
        return tuple(pushed_forward(ctx.primitive, saved, tangents))
    finally:
        eager.set_tangents_enabled(False)
