"""Whether tensors share memory, and whether it has changed without torch counting that."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchrules._torch import eager, functorch
from torchrules._torch.anatomy import is_thin
from torchrules._torch.compiler import tracing
from torchrules._torch.probes import unobserved

#: A tensor is summed in this many columns. The prime keeps them out of step with its rows, and the 8 makes it fast.
_COLUMNS = 8 * 251
_INTEGERS = {1: torch.uint8, 2: torch.int16}


class Checksum:
    """A tensor's bits, summed, to see a write that torch does not count. It takes no copy and no wait for a device."""

    def __init__(self, tensor: Tensor) -> None:
        with functorch.Outside(), unobserved():
            self.tensor = tensor.detach()  # It keeps this shape, whatever becomes of the other's.
        self.sums = self._of(self.tensor)

    @staticmethod
    def can_cover(tensor: Tensor) -> bool:
        is_dense = has_memory(tensor) and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)
        if not (is_dense and is_thin(type(tensor)) and eager.has_storage(tensor) and tensor.numel()):
            return False
        with unobserved():
            return tensor.untyped_storage().nbytes() >= span_of(tensor).stop

    def latest(self) -> Tensor:
        """The sums as they are now. Memory that has been freed counts as unchanged."""
        return self._of(self.tensor) if self.can_cover(self.tensor) else self.sums

    def differences(self) -> Tensor:
        return self.latest() != self.sums

    @staticmethod
    def _of(tensor: Tensor) -> Tensor:
        with functorch.Outside(), unobserved():
            tensor = eager.plain(tensor)
            # In the order of its memory and without what is broadcast, most tensors are flat already.
            dims = sorted((pair for pair in zip(tensor.stride(), tensor.shape) if pair[0]), reverse=True)
            once = tensor.as_strided([size for _, size in dims] + [1], [stride for stride, _ in dims] + [1])
            bits = once.contiguous().view(-1).view(_INTEGERS.get(tensor.element_size(), torch.int32))
            return column_sums(bits, bits.dtype)


def counting_writes(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call an op, and count its changes to the tensors after the first, which torch does not."""
    state = [functorch.raw(each) for each in (*args[1:], *kwargs.values()) if isinstance(each, Tensor)]
    checksums = [(each, Checksum(each)) for each in state if Checksum.can_cover(each)]
    result = op(*args, **kwargs)
    with functorch.Outside(), unobserved():
        for each, before in checksums:
            if before.tensor.shape != each.shape or before.differences().any():
                eager.count_change(each)
    return result


def span_of(tensor: Tensor) -> range:
    """The bytes of its storage from the tensor's first element to its last."""
    count = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    start = int(tensor.storage_offset()) * tensor.element_size()
    return range(start, start + count * tensor.element_size())


def column_sums(flat: Tensor, dtype: torch.dtype) -> Tensor:
    """A few numbers that change with the elements of a flat tensor, and with their order."""
    whole = len(flat) - len(flat) % _COLUMNS
    return torch.cat([flat[:whole].view(-1, _COLUMNS).sum(0, dtype=dtype), flat[whole:].to(dtype)])


def has_memory(tensor: Tensor) -> bool:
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
