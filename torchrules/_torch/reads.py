"""Which of some tensors a piece of code gives to an op, eagerly or while Dynamo traces it."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Size, Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from torchrules._torch import functorch
from torchrules._torch.reflection import symbolically
from torchrules._torch.replays import active_modes


def with_reads(tensors: Sequence[Tensor], run: Callable[[], Any]) -> tuple[Any, list[bool]]:
    """The result of `run`, and for each of the tensors whether that read it."""
    if not tensors:
        return run(), []
    if is_dynamo_compiling():
        before = symbolically("count_uses", tensors)
        result = run()
        return result, [new > old for old, new in zip(before, symbolically("count_uses", tensors))]
    with _Reading(tensors) as reading:
        result = run()
    return result, [id(tensor) not in reading.unread for tensor in tensors]


def count_as_read(tensors: Sequence[Tensor]) -> None:
    """Note the operands of something that no mode is offered, such as a rule."""
    for mode in active_modes():
        if isinstance(mode, _Reading):
            mode.note(tensors)


class _Reading(TorchFunctionMode):
    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.unread, self._depth = set(map(id, tensors)), functorch.depth()

    def note(self, values: Iterable[Any]) -> None:
        # Outside a transform, as in a rule's `forward`, its wrappers have made way for the tensors themselves.
        for value in values if functorch.depth() >= self._depth else ():
            self.unread.difference_update(map(id, value if type(value) in (tuple, list) else [value]))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, (Tensor, tuple, list, float)) and type(result) is not Size:
            self.note((*args, *kwargs.values()) if kwargs else args)
        return result
