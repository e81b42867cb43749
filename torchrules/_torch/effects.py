"""Ops that call Python each time a compiled graph runs."""

from collections.abc import Callable
from typing import Any

import torch
from torch._higher_order_ops.effects import _EffectType, _register_effectful_op

_library = torch.library.Library("torchrules", "FRAGMENT")


def define_effect(name: str, parameters: str, effect: Callable[..., object]) -> Any:
    """An op that no pass may drop or merge. It takes a tensor, for Inductor to place it, then `parameters`.

    Torch 2.10 cannot put one in the backward of a `Function`.
    """
    op = _define(name, parameters, "()", effect, lambda: None)
    _register_effectful_op(op, _EffectType.ORDERED)
    torch.fx.node.has_side_effect(op)
    return op


def define_factor(name: str, parameters: str, effect: Callable[..., object]) -> Any:
    """An op that returns 1. It runs after its tensor is known, if something multiplied by it is used."""
    op = _define(name, parameters, "Tensor", effect, lambda: torch.ones((), dtype=torch.uint8, device="cpu"))
    torch.library.register_vmap(op, lambda _info, _dims, *arguments: (op(*arguments), None), lib=_library)
    return op


def _define(
    name: str, parameters: str, returns: str, effect: Callable[..., object], result: Callable[[], Any]
) -> Any:
    def run(_: torch.Tensor, *arguments: Any) -> Any:
        effect(*arguments)
        return result()

    while hasattr(torch.ops.torchrules, name):  # Pytester imports modules again, and ops outlive them.
        name += "_again"
    _library.define(f"{name}(Tensor anchor, {parameters}) -> {returns}", tags=(torch.Tag.cudagraph_unsafe,))
    _library.impl(name, run, "CompositeExplicitAutograd")
    op = getattr(torch.ops.torchrules, name).default
    torch.library.register_fake(op, lambda *_: result(), lib=_library)
    return op
