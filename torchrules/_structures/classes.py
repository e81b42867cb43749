"""Which kind of structure a class makes, and which tensors hide in an object that cannot be taken apart."""

import collections
import enum
import functools
import gc
import logging
import numbers
import types
import weakref
from typing import Any

import torch
from torch import Tensor

from torchrules._structures.layout import ByReference
from torchrules._torch import containers
from torchrules._torch.sharding import handle_types

_ATOMS = (
    *(type(None), type(...), numbers.Number, str, bytes, range, slice, enum.Enum),
    *(type, types.ModuleType, types.CodeType, logging.Logger, ByReference),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size),
    *(torch.SymInt, torch.SymFloat, torch.SymBool),
    *handle_types(),
)
EXACT: dict[type, str] = {
    **dict.fromkeys((torch.Tensor, torch.nn.Parameter), "tensor"),
    **dict.fromkeys((type(None), bool, int, float, str), "atom"),
    tuple: "tuple",
    list: "list",
    dict: "dict",
    collections.OrderedDict: "dict",
    collections.defaultdict: "dict",
    collections.deque: "deque",
    set: "set",
    frozenset: "set",
    types.SimpleNamespace: "object",
    types.FunctionType: "function",
    types.MethodType: "method",
    types.BuiltinMethodType: "builtin",
    functools.partial: "partial",
    **dict.fromkeys((weakref.ref, *weakref.ProxyTypes), "weak"),
}


def classify(cls: type) -> str:
    """The class's kind: a key of `KINDS`, "tensor", "atom", or if it cannot be split "sealed" or "compiled"."""
    if cls in EXACT:
        return EXACT[cls]
    return "registered" if containers.is_registered(cls) else _classify_by_ancestry(cls)


@functools.lru_cache(maxsize=1024)
def _classify_by_ancestry(cls: type) -> str:
    if issubclass(cls, torch.Tensor):
        return "tensor"
    if issubclass(cls, _ATOMS):
        return "atom"
    if issubclass(cls, torch.nn.Module):
        return "compiled" if containers.is_compiled_module(cls) else "module"
    if (cls.__module__, cls.__name__) == ("numpy", "ndarray"):
        return "array"
    if hasattr(cls, "__del__"):  # A copy would release what the original still uses.
        return "sealed"
    for base in (list, dict, types.SimpleNamespace):
        if issubclass(cls, base):
            return EXACT[base]
    if issubclass(cls, tuple) and not hasattr(cls, "n_sequence_fields"):
        return "tuple"
    try:
        object.__new__(cls)
    except TypeError:  # Some of its state is in C.
        return "sealed"
    return "sealed" if cls is object else "object"


def reaches_tensors(obj: object) -> bool:
    return bool(tensors_within(obj))


def is_plain_value(obj: object) -> bool:
    """Whether it leads to no tensor, even by a weak reference."""
    return not tensors_within(obj, ("tensor", "weak"))


def hides_tensors(obj: object) -> bool:
    """Whether an object refers to tensors, apart from the constants that a callable such as a memo may hold."""
    return any(tensor.requires_grad or not callable(obj) for tensor in tensors_within(obj))


def tensors_within(obj: object, kinds: tuple[str, ...] = ("tensor",)) -> list[Tensor]:
    """The tensors that the garbage collector finds from an object, without going through globals."""
    pending: list[Any] = [obj]
    seen, tensors = {id(obj)}, []
    while pending:
        current = pending.pop()
        if type(current) is types.FunctionType:
            seen |= {id(getattr(current, name)) for name in ("__globals__", "__builtins__")}
        kind = classify(type(current))
        if kind in kinds:
            tensors.append(current)
        elif kind not in ("atom", "weak") and type(current) is not types.FrameType:
            fresh = [other for other in gc.get_referents(current) if id(other) not in seen]
            seen.update(map(id, fresh))
            pending += fresh
    return tensors
