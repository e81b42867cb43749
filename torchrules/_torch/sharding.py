"""Process groups, meshes and DTensors. Importing this does not import them."""

import functools
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

_DTENSOR = "torch.distributed.tensor"


@functools.cache
def handle_types() -> tuple[type, ...]:
    """The classes that stand for a set of ranks, and so mean nothing once copied."""
    if not torch.distributed.is_available():
        return ()
    from torch.distributed.device_mesh import DeviceMesh

    return torch.distributed.ProcessGroup, DeviceMesh


def is_distributed_binding(cls: type) -> bool:
    """Whether it is a class of `torch.distributed`, or one of the C++ classes behind that."""
    return str(cls.__module__).startswith(("torch.distributed.distributed_c10d", "torch._C._distributed"))


class Sharding(NamedTuple):
    """How a DTensor lies on its ranks."""

    mesh: Any
    placements: tuple[Any, ...]

    def summed(self) -> "Sharding":
        """This sharding with no sum pending, which is how a derivative of such a tensor can always be laid out."""
        replicated = sys.modules[_DTENSOR].Replicate()
        return Sharding(self.mesh, tuple(replicated if p.is_partial() else p for p in self.placements))

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        summed = self.summed()
        whole = sys.modules[_DTENSOR].zeros(
            shape, dtype=dtype, device_mesh=self.mesh, placements=summed.placements
        )
        return self.joined(whole.to_local(), shape)

    def joined(self, shard: Tensor, shape: Sequence[int]) -> Tensor:
        """The DTensor of this shape, of which this rank holds `shard`."""
        stride = torch.empty(shape, device="meta").stride()
        return sys.modules[_DTENSOR].DTensor.from_local(  # type: ignore[no-any-return]
            shard, self.mesh, self.placements, run_check=False, shape=torch.Size(shape), stride=stride
        )

    def shard_of(self, tensor: Any) -> Tensor:
        """This rank's part of a DTensor, once that is laid out in this way."""
        if tuple(tensor.placements) != self.placements:
            tensor = tensor.redistribute(self.mesh, self.placements)
        shard = tensor.to_local()
        return shard.wait() if hasattr(shard, "wait") else shard  # type: ignore[no-any-return]


def sharding_of(tensor: Any) -> Sharding | None:
    if (
        type(tensor) is Tensor
        or getattr(sys.modules.get(_DTENSOR), "DTensor", None) not in type(tensor).__mro__
    ):
        return None
    return Sharding(tensor.device_mesh, tuple(tensor.placements))


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()
