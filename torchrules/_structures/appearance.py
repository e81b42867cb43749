"""A tensor's class and Python attributes, which an alias or a transform's wrapper of it lacks."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchrules._torch import eager, functorch
from torchrules._torch.anatomy import is_thin
from torchrules._torch.compiler import tracing
from torchrules._torch.probes import unobserved
from torchrules._torch.reflection import symbolically, untraced

Appearance = tuple[type[Tensor], dict[str, Any]]


class _InForwardMode:
    """Marks the class of a parameter's stand-in, which does not require grad and yet is not frozen."""


def appearance_of(tensor: Tensor) -> Appearance:
    """The class and the attributes, which a transform's wrapper may be hiding."""
    if type(tensor) in (Tensor, torch.nn.Parameter) and eager.has_storage(tensor):
        return type(tensor), tensor.__dict__
    layers = functorch.layers(tensor)
    cls = type(layers[-1]) if type(tensor) is Tensor else type(tensor)
    if cls is not Tensor and not is_thin(cls):
        return type(tensor), vars(tensor)
    return cls, next(filter(None, map(vars, (*layers, *_primal_of(layers)))), vars(tensor))


def _primal_of(layers: Sequence[Tensor]) -> list[Tensor]:
    """The tensor that `torch.func.jvp` was given, if this is the view of it that carries the tangent."""
    if not (eager.in_dual_level() and layers[1:]) or tracing():
        return []
    with unobserved():
        view, base = layers[-1], eager.view_base(layers[-1])
        return (
            [base] if base is not None and (base.shape, base.stride()) == (view.shape, view.stride()) else []
        )


def with_appearance(alias: Tensor, look: Appearance) -> Tensor:
    """An alias that nobody else holds, with this look. The attributes are shared, so that no write is lost."""
    cls, attributes = look
    if not is_thin(type(alias)):
        # A tracer's tensor cannot change its class, so it gets that class's members too.
        added = set(dir(cls)) - set(dir(alias)) if is_thin(cls) else ()
        members = {name: inspect.getattr_static(cls, name) for name in added}
        members = {name: m.__get__(alias) if inspect.isfunction(m) else m for name, m in members.items()}
        attributes = {**members, **attributes}
        vars(alias).update({name: value for name, value in attributes.items() if name not in vars(alias)})
        return alias
    if type(alias) is not cls and is_thin(cls):
        alias = alias.as_subclass(cls)
    alias.__dict__ = attributes
    return alias


def detached(tensor: Tensor) -> Tensor:
    """The tensor without its history, but with its class and attributes."""
    return with_appearance(tensor.detach(), appearance_of(tensor))


def with_attributes_of(tensor: Tensor, copy: Tensor) -> Tensor:
    """A new copy or alias of a plain tensor, with that one's attributes, such as the scale of a gradient."""
    if type(tensor) is Tensor and tensor.__dict__:
        vars(copy).update(vars(tensor))
    return copy


def is_frozen_parameter(tensor: Tensor) -> bool:
    return (
        not tensor.requires_grad
        and isinstance(tensor, torch.nn.Parameter)
        and not isinstance(tensor, _InForwardMode)
    )


def posing_as(leaf: Tensor, variable: Tensor) -> Tensor:
    """A transform's own tensor, with the class of the caller's `leaf` and a copy of its attributes."""
    if is_dynamo_compiling():
        variable = as_subclass(variable, subclass_of(leaf))
        for name, value in (symbolically("tensor_attributes", leaf, None) or {}).items():
            setattr(variable, name, value)
        return variable
    cls, attributes = appearance_of(leaf)
    with unobserved():  # A watcher may say that one with a tangent requires grad.
        if issubclass(cls, torch.nn.Parameter) and is_thin(cls) and not variable.requires_grad:
            cls = _marked(cls)
    if cls is torch.nn.Parameter and type(variable) is Tensor:
        variable.__class__ = cls  # `as_subclass` would add a node for each parameter.
    return with_appearance(variable, (cls, dict(attributes))) if is_thin(cls) else variable


@functools.cache
def _marked(cls: type[Tensor]) -> type[Tensor]:
    return cls if issubclass(cls, _InForwardMode) else type(cls.__name__, (cls, _InForwardMode), {})


def subclass_of(tensor: Tensor) -> Appearance | None:
    """The appearance of a user's subclass, which a result or a gradient keeps. That of a parameter is left behind."""
    cls = type(tensor)
    if cls is Tensor or cls is torch.nn.Parameter or not untraced(_is_thin_subclass, cls):
        return None
    return cls, {} if is_dynamo_compiling() else dict(vars(tensor))


def _is_thin_subclass(cls: type[Tensor]) -> bool:
    return is_thin(cls) and not issubclass(cls, torch.nn.Parameter)


def as_subclass(tensor: Tensor, subclass: Appearance | None) -> Tensor:
    if subclass is None:
        return tensor
    restored = tensor.as_subclass(subclass[0])
    if subclass[1]:
        vars(restored).update(subclass[1])
    return restored
