"""The tensors that a watched method gets. They look like the caller's, and keep it from the caller's graph."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torchrules._rule.reading.definition import Method
from torchrules._rule.record import Look
from torchrules._torch import eager, functorch
from torchrules._torch.compiler import tracing

#: The place of a tangent or a cotangent. Any other tensor's is its index among the inputs and results.
SEED = -1


def is_thin(cls: type[Tensor]) -> bool:
    """Whether its instances are ordinary tensors underneath, which another tensor can be dressed up as."""
    return cls.__torch_dispatch__ is Tensor.__torch_dispatch__


def look_of(tensor: Tensor) -> Look:
    """The class and the attributes, which a transform's wrapper may be hiding."""
    layers = functorch.layers(tensor)
    cls = type(layers[-1]) if type(tensor) is Tensor else type(tensor)
    if not is_thin(cls):
        return type(tensor), vars(tensor)
    return cls, next((vars(layer) for layer in layers if vars(layer)), vars(tensor))


def dressed(alias: Tensor, look: Look) -> Tensor:
    """An alias that nobody else holds, with this look. The attributes are shared, so that no write is lost."""
    cls, attributes = look
    if not is_thin(type(alias)):
        vars(alias).update({name: value for name, value in attributes.items() if name not in vars(alias)})
        return alias
    if type(alias) is not cls and is_thin(cls):
        alias = alias.as_subclass(cls)
    alias.__dict__ = attributes
    return alias


def stand_ins(
    method: Method, tensors: Sequence[Any], places: Sequence[int], looks: Mapping[int, Look], copies: bool
) -> list[Any]:
    """What `method` gets for each tensor. With `copies`, an opaque one cannot reach the caller's memory on the CPU.

    Autograd inside the method must find the arguments independent, even where one was computed from another.
    """
    keeps_history = (
        torch.is_grad_enabled()
        or functorch.depth() > 0
        or (eager.in_dual_level() and method.name != "forward")
    )
    given: list[Any] = []
    for tensor, place in zip(tensors, places):
        look = looks.get(place)
        if tensor is None:
            new = None
        elif method.opaque:
            new = eager.plain(tensor)
            new = dressed(new.clone() if copies and new.is_cpu else new, look or _own_look(tensor))
        elif (look is None or look[1] is tensor.__dict__) and (
            not tensor.requires_grad or place == SEED or (not keeps_history and _is_own_leaf(tensor, given))
        ):
            new = tensor
        elif not keeps_history:
            new = dressed(tensor.detach(), look or _own_look(tensor)).requires_grad_(tensor.requires_grad)
        elif tensor.layout is torch.strided:
            with torch.enable_grad():
                new = dressed(tensor.view_as(tensor), look or _own_look(tensor))
        else:
            new = tensor
        given.append(new)
    return given


def _is_own_leaf(tensor: Tensor, earlier: list[Any]) -> bool:
    """Whether the method can have the caller's very tensor, as a parameter usually can."""
    if not tensor.is_leaf or eager.has_hooks(tensor):
        return False
    for other in earlier:  # noqa: SIM110 (a generator would double the cost)
        if other is tensor:
            return False
    return True


def _own_look(tensor: Tensor) -> Look:
    return type(tensor), tensor.__dict__ if is_thin(type(tensor)) or not tracing() else {}
