"""Which tensors have derivatives, and how precise they are."""

from typing import Protocol

import torch


class _Typed(Protocol):
    @property
    def dtype(self) -> torch.dtype: ...


class _Placed(_Typed, Protocol):
    @property
    def device(self) -> torch.device: ...


def is_inexact(value: _Typed) -> bool:
    return value.dtype.is_floating_point or value.dtype.is_complex


def is_coarse(value: _Typed) -> bool:
    """Whether it is a float in eight bits, for which torch has casts but no arithmetic."""
    return value.dtype.is_floating_point and value.dtype.itemsize == 1


def rounding_of(value: _Placed) -> float:
    """The relative error of its arithmetic. By default cuDNN and Triton round float32 to the ten bits of TF32."""
    is_tf32 = value.dtype.to_real() is torch.float32 and value.device.type == "cuda"
    return 2.0**-10 if is_tf32 else torch.finfo(value.dtype).eps
