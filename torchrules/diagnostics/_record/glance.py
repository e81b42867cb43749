"""The two looks for a NaN that are cheap enough for every backward pass: at the loss, and at one gradient.

Tensors on other devices are not looked at, since that would wait for them.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

#: Up to this many numbers, asking Python is quicker than dispatching a reduction.
_FEW = 256


def loss_is_finite(loss: Any) -> bool:
    if type(loss) is not Tensor or not loss.is_cpu:
        return True
    number = loss.item() if loss.numel() == 1 else _total(loss)
    return number - number == 0


class Sentinel:
    """A leaf far from the loss, which a NaN born anywhere on the way would reach."""

    def __init__(self) -> None:
        self._leaf: Callable[[], Tensor | None] = _nothing
        self._is_short = False

    def choose(self, leaves: Sequence[Tensor]) -> None:
        """`leaves` go from the nearest to the loss to the farthest."""
        leaf = min(leaves[-2:], key=Tensor.numel)
        is_dense = leaf.grad is not None and leaf.grad.layout is torch.strided
        self._leaf, self._is_short = weakref.ref(leaf), is_dense and leaf.dim() == 1 and len(leaf) < _FEW

    def forget(self, tensor: Tensor | None = None) -> None:
        if tensor is None or self._leaf() is tensor:
            self._leaf = _nothing

    def is_finite(self) -> bool:
        leaf = self._leaf()
        gradient = None if leaf is None else leaf.grad
        if type(gradient) is not Tensor or not gradient.is_cpu:
            return True
        try:
            number = sum(gradient.tolist()) if self._is_short else _total(gradient)
        except (RuntimeError, TypeError):  # Its layout or shape has changed since it was chosen.
            number = _total(gradient)
        return number - number == 0


def _total(tensor: Tensor) -> complex:
    return tensor.detach().sum().item() if tensor.layout is torch.strided else 0.0


def _nothing() -> None:
    return None
