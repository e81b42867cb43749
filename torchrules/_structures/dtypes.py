"""Which tensors have derivatives."""

from typing import Protocol

import torch


class _Typed(Protocol):
    @property
    def dtype(self) -> torch.dtype: ...


def is_inexact(value: _Typed) -> bool:
    return value.dtype.is_floating_point or value.dtype.is_complex
