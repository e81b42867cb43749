"""The tensors that a watched method gets. They look like the caller's, and keep it from the caller's graph."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torchrules._structures.appearance import Appearance, with_appearance
from torchrules._torch import eager, functorch
from torchrules._torch.anatomy import is_thin
from torchrules._torch.compiler import tracing

#: The place of a tangent or a cotangent. Any other tensor's is its index among the inputs and results.
SEED = -1


def stand_ins(
    tensors: Sequence[Any], places: Sequence[int], appearances: Mapping[int, Appearance], keeps_history: bool
) -> list[Any]:
    """What a method gets for each tensor. Autograd inside it finds them independent, however they were computed.

    Unless their history is wanted, a leaf such as a parameter is the caller's very tensor.
    """
    given: list[Any] = []
    for tensor, place in zip(tensors, places):
        look = appearances.get(place) if appearances else None
        if tensor is None or (look and look[1] is not tensor.__dict__):
            is_fit = tensor is None
        elif place == SEED or not (
            tensor.requires_grad or (keeps_history and functorch.requires_grad_anywhere(tensor))
        ):
            is_fit = True
        else:
            is_fit = tensor.is_leaf and not keeps_history
            for other in given:
                is_fit = is_fit and other is not tensor
        given.append(tensor if is_fit else _alias(tensor, look or _own_appearance(tensor), keeps_history))
    return given


def requiring_grad(tensors: Sequence[Any], wanted: Sequence[bool]) -> list[Any]:
    """The tensors, of which the `wanted` ones require grad as the caller's do. A graph passes only their values."""
    return [
        with_appearance(tensor.detach(), _own_appearance(tensor)).requires_grad_() if is_wanted else tensor
        for tensor, is_wanted in zip(tensors, wanted)
    ]


def _alias(tensor: Tensor, look: Appearance, keeps_history: bool) -> Tensor:
    if not keeps_history and not functorch.depth():
        return with_appearance(tensor.detach(), look).requires_grad_(tensor.requires_grad)
    if tensor.layout is not torch.strided:
        return tensor
    with torch.enable_grad():
        # A view refuses a sparse gradient.
        return with_appearance(torch.ops.aten.alias.default(tensor), look)


def plain_stand_ins(
    tensors: Sequence[Any],
    places: Sequence[int],
    appearances: Mapping[int, Appearance],
    copied: Sequence[int],
) -> list[Any]:
    """What an opaque method gets. It cannot reach the caller's memory at the `copied` positions."""
    given: list[Any] = []
    for at, (tensor, place) in enumerate(zip(tensors, places)):
        if tensor is not None:
            new = eager.plain(tensor)
            if place == SEED and new.layout is torch.strided and not _has_twin(new, tensors, places):
                new = new.contiguous()
            tensor = with_appearance(
                new.clone() if at in copied else new, appearances.get(place) or _own_appearance(tensor)
            )
        given.append(tensor)
    return given


def _own_appearance(tensor: Tensor) -> Appearance:
    return type(tensor), tensor.__dict__ if is_thin(type(tensor)) or not tracing() else {}


def _has_twin(seed: Tensor, tensors: Sequence[Any], places: Sequence[int]) -> bool:
    """Whether it is laid out as a saved tensor is. Any other layout is an accident, which a kernel would not expect."""
    saved = (each for each, place in zip(tensors, places) if place != SEED and each is not None)
    return any(
        each.layout is torch.strided
        and not each.is_nested
        and (each.shape, each.stride()) == (seed.shape, seed.stride())
        for each in saved
    )
