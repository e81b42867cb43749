"""An op that calls Python each time a compiled graph runs, and that no compiler pass may drop or merge."""

from collections.abc import Callable
from typing import Any

import torch
from torch._higher_order_ops.effects import _EffectType, _register_effectful_op

_library = torch.library.Library("torchrules", "FRAGMENT")


def define_effect(name: str, parameters: str, effect: Callable[..., None]) -> Any:
    """The op takes a tensor, which Inductor needs to place it, and then `parameters`."""
    _library.define(f"{name}(Tensor anchor, {parameters}) -> ()", tags=(torch.Tag.cudagraph_unsafe,))
    _library.impl(name, lambda _, *arguments: effect(*arguments), "CompositeExplicitAutograd")
    op = getattr(torch.ops.torchrules, name).default
    torch.library.register_fake(op, lambda *_: None, lib=_library)
    _register_effectful_op(op, _EffectType.ORDERED)
    torch.fx.node.has_side_effect(op)
    return op


def is_allowed_in_graph(function: type) -> bool:
    """Whether Dynamo records calls to it without looking inside, so that no effect can be put there."""
    from torch._dynamo.trace_rules import is_callable_allowed

    return bool(is_callable_allowed(function))
