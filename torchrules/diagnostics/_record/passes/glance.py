"""The two looks that are cheap enough for every backward pass: at the loss, and at one gradient.

Tensors on other devices are not looked at, since that would wait for them.
"""

import weakref
from collections.abc import Sequence
from threading import get_ident
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrules.diagnostics._record.inventory.leaves import Leaves

#: Up to this many numbers, asking Python is quicker than dispatching a reduction.
_FEW = 256


def loss_is_finite(loss: Any) -> bool:
    if type(loss) is not Tensor or not loss.is_cpu:
        return True
    number = loss.item() if loss.numel() == 1 else _total(loss)
    return number - number == 0


class _Choice(NamedTuple):
    leaf: weakref.ref[Tensor]
    thread: int
    is_short: bool
    was_zero: bool


class Sentinel:
    """A leaf far from the loss, which a NaN or a zero born anywhere on the way would reach."""

    def __init__(self) -> None:
        self._choice: _Choice | None = None

    def choose(self, tensors: Sequence[Tensor], leaves: Leaves) -> None:
        """After a checked pass. `tensors` go from the nearest to the loss to the farthest."""
        leaf = min(tensors[-2:], key=Tensor.numel)
        is_short, was_zero = (
            leaf.dim() == 1 and len(leaf) < _FEW,
            leaves.of(leaf).gradients["zero"].streak > 0,
        )
        self._choice = _Choice(weakref.ref(leaf), get_ident(), is_short, was_zero)

    def forget(self) -> None:
        self._choice = None

    def looks_well(self) -> bool:
        choice = self._choice
        # Reading `.grad` while its own thread clears it crashes torch.
        leaf = choice.leaf() if choice and choice.thread == get_ident() else None
        gradient = None if leaf is None else leaf.grad
        if choice is None or type(gradient) is not Tensor or not gradient.is_cpu:
            return True
        try:
            number = sum(gradient.tolist()) if choice.is_short else _total(gradient)
        except (RuntimeError, TypeError):  # It is sparse, or its shape has changed.
            number = _total(gradient)
        if number == 0 and not choice.was_zero:
            return bool(gradient.any())
        return number - number == 0


def _total(tensor: Tensor) -> complex:
    """A sparse tensor passes for a healthy one."""
    return tensor.detach().sum().item() if tensor.layout is torch.strided else 1.0
