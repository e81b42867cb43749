"""Memory that a method shares with others, and that may change without torch counting it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrules._rule.reading.places import same_values
from torchrules._torch import eager, functorch
from torchrules._torch.compiler import tracing


class SharedMemory(NamedTuple):
    """An argument's memory, as NumPy or other foreign code gets it."""

    at: int
    exposed: Tensor
    #: What it held. Unless the method has an address, this is the caller's tensor and `exposed` a copy.
    before: Tensor
    is_copy: bool
    #: The first version of `exposed`, if torch counts the changes to that.
    version: int | None = None
    #: Whether torch's own ops may use the copy as scratch space.
    is_expendable: bool = False

    def was_changed_by_torch(self) -> bool:
        return self.version is not None and eager.version(self.exposed) != self.version

    def was_overwritten(self) -> bool:
        if functorch.raw(self.exposed) is not self.exposed or tracing():
            return self.was_changed_by_torch()
        return not same_values(eager.plain(self.before), self.exposed)

    def instead_of_a_copy(self, tensor: Tensor) -> "SharedMemory":
        """The same, where the method gets the caller's tensor after all. The copy then tells what that held."""
        return (
            self._replace(exposed=tensor, before=self.exposed, is_copy=False, version=eager.version(tensor))
            if self.is_copy
            else self._replace(exposed=tensor)
        )

    def restore(self) -> None:
        if not self.is_copy:
            self.exposed.data.copy_(self.before)


def lend(at: int, tensor: Tensor, is_address: bool) -> SharedMemory | None:
    """What a method gets for an address or an array of an argument, if that can be checked afterwards."""
    if not (_has_memory(tensor) and tensor.is_cpu):
        return None
    copy = eager.plain(tensor).clone()
    # Code may tell tensors apart by their addresses, so it gets the true one.
    return SharedMemory(at, tensor, copy, False) if is_address else SharedMemory(at, copy, tensor, True)


def lend_data(at: int, data: Tensor, may_change: bool, is_expendable: bool) -> SharedMemory:
    """What a method gets for an argument's `.data`."""
    copy = eager.plain(data).clone() if _has_memory(data) else data.clone()
    if may_change:
        return SharedMemory(at, data, copy, False)
    return SharedMemory(at, copy, data, True, eager.version(copy), is_expendable)


def _has_memory(tensor: Tensor) -> bool:
    return functorch.raw(tensor) is tensor and tensor.layout is torch.strided and not tracing()


def aliases(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors share memory, under any transform's wrappers."""
    a, b = functorch.raw(a), functorch.raw(b)
    return a is b or eager.shares_storage(a, b)


def base_of(tensor: Tensor) -> Tensor:
    """The tensor of which autograd knows this one to be a view, or else itself."""
    base = eager.view_base(tensor)
    return tensor if base is None else base


def is_same_memory(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors are the same elements, as a tensor and its round trip through NumPy are."""
    if a is b or a.layout is not torch.strided or b.layout is not torch.strided:
        return a is b
    if (a.shape, a.stride(), a.dtype, a.is_conj()) != (b.shape, b.stride(), b.dtype, b.is_conj()):
        return False
    if aliases(a, b):
        return a.storage_offset() == b.storage_offset()
    return is_borrowed(a, ()) and eager.has_storage(b) and a.data_ptr() == b.data_ptr()


def is_borrowed(result: Any, held: Sequence[Tensor]) -> bool:
    """Whether a result lives in memory that a later run may write over."""
    if type(result) is not Tensor or functorch.level_of(result) != -1 or result.layout is not torch.strided:
        return False
    if functorch.is_legacy_batched(result) or eager.is_zero_placeholder(result):
        return False
    for tensor in held:
        if eager.shares_storage(tensor, result):
            return True
    return not result.untyped_storage().resizable()  # The memory is NumPy's, or another library's.
