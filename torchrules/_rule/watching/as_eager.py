"""Ops that compute something else under a `torch.func` transform, made to compute what they did in `forward`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchrules._rule import autocast
from torchrules._rule.reading.ops import tensors_in
from torchrules._torch import eager, functorch
from torchrules._torch.anatomy import with_globals
from torchrules._torch.compiler import tracing


def as_eager(name: str, func: Callable[..., Any]) -> Callable[..., Any]:
    """The op of this name, for a method that has opened a transform."""
    return functools.partial(_MENDED[name], func) if name in _MENDED and not tracing() else func


def _dropout(func: Callable[..., Any], input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """A transform draws its mask in the order of the indices, and plain torch may in that of the memory."""
    if functorch.open_vmaps() or input.layout is not torch.strided or input.is_contiguous():
        return func(input, *args, **kwargs)
    with functorch.Outside():
        ones = torch.ones_like(functorch.raw(input))
        factor = func(ones, *args, **kwargs)
    if factor is not ones:
        return input * factor
    return input.mul_(factor) if eager.version(ones) else input  # It works in place, or is switched off.


def _cast_first(func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A transform takes it apart before autocast has cast its operands, so that its steps have other precisions."""
    if not eager.autocast_active():
        return func(*args, **kwargs)
    dtypes = dict(autocast.state())

    def lowered(value: Any) -> Any:
        is_eligible = isinstance(value, Tensor) and value.is_floating_point() and value.dtype != torch.float64
        return value.to(dtypes.get(value.device.type, value.dtype)) if is_eligible else value

    return autocast.under((), func)(
        *map(lowered, args), **{key: lowered(each) for key, each in kwargs.items()}
    )


def _linear(func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """For a batch, `forward` ran under vmap and was taken apart too."""
    is_batched = any(map(functorch.is_batched_anywhere, tensors_in([*args, *kwargs.values()])))
    return func(*args, **kwargs) if is_batched else _cast_first(func, *args, **kwargs)


def _multi_head_attention(func: Any, *args: Any, **kwargs: Any) -> Any:
    """It is one op to a watcher, so a copy of it and of its helpers calls the mended ones."""
    names = dict(func.__globals__)
    for name in func.__code__.co_names:
        if name in _UNDER_AUTOCAST:
            names[name] = functools.partial(_UNDER_AUTOCAST[name], names[name])
        elif getattr(names.get(name), "__globals__", None) is func.__globals__:
            names[name] = with_globals(names[name], names)
    return with_globals(func, names)(*args, **kwargs)


_UNDER_AUTOCAST = {"linear": _linear, "scaled_dot_product_attention": _cast_first}
_MENDED: dict[str, Callable[..., Any]] = {
    "dropout": _dropout,
    "dropout_": _dropout,
    **_UNDER_AUTOCAST,
    "multi_head_attention_forward": _multi_head_attention,
}
