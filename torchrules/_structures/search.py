"""Looking for tensors in an object that cannot be taken apart, through the garbage collector's eyes."""

import gc
import types
from typing import Any

from torch import Tensor

from torchrules._structures.classes import classify


def reaches_tensors(obj: object) -> bool:
    return bool(_tensors_within(obj))


def hides_tensors(obj: object) -> bool:
    """Apart from the constants that a callable, such as a memoised function, may well hold."""
    return any(tensor.requires_grad or not callable(obj) for tensor in _tensors_within(obj))


def _tensors_within(obj: object) -> list[Tensor]:
    """Those that it refers to, short of going through globals."""
    pending: list[Any] = [obj]
    seen, tensors = {id(obj)}, []
    while pending:
        current = pending.pop()
        if type(current) is types.FunctionType:
            seen |= {id(getattr(current, name)) for name in ("__globals__", "__builtins__")}
        kind = classify(type(current))
        if kind == "tensor":
            tensors.append(current)
        elif kind not in ("atom", "weak") and type(current) is not types.FrameType:
            fresh = [other for other in gc.get_referents(current) if id(other) not in seen]
            seen.update(map(id, fresh))
            pending += fresh
    return tensors
