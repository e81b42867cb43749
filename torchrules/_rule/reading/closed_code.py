"""Tell from a function's bytecode that it can reach nothing but its arguments and a few libraries."""

import dis
import enum
import functools
import inspect
import types
from collections.abc import Iterator
from typing import Any

import torch

from torchrules._rule.reading.slots import CONSTANT_TYPES
from torchrules._torch.reflection import split_function

_METHODS = (types.MethodType, staticmethod, classmethod)
#: Stands for a name that is no global.
_BUILTIN = object()


class _Extent(enum.IntEnum):
    TORCH = 0
    #: Values may leave torch, but no other tensor comes within reach.
    NUMERIC = 1
    ANYTHING = 2


_BUILTINS = {
    **dict.fromkeys(
        ("abs", "isinstance", "len", "max", "min", "range", "sum", "tuple", "zip"), _Extent.TORCH
    ),
    **dict.fromkeys(
        ("bool", "complex", "enumerate", "float", "int", "list", "pow", "round"), _Extent.NUMERIC
    ),
}
_PACKAGES = {
    "torch": _Extent.TORCH,
    **dict.fromkeys(("torchrules", "math", "numpy", "scipy"), _Extent.NUMERIC),
}


class Reach:
    """Most small rules are closed in this way, and then need no watching op by op."""

    def __init__(self, function: Any) -> None:
        self._function = function
        #: Every name and attribute that the code mentions, and its helpers' if they reach only torch.
        self.names = _names_in(function.__code__) if hasattr(function, "__code__") else frozenset()
        # What the verdict rests on, and may be replaced later.
        self._codes: dict[types.FunctionType, types.CodeType] = {}
        self._globals: list[tuple[dict[str, Any], str, Any]] = []
        self._extent = self._read(function)
        if self._extent is _Extent.TORCH:
            aliased = {getattr(value, "__name__", "") for _, _, value in self._globals}
            self.names = self.names.union(aliased, *map(_names_in, self._codes.values()))

    @functools.cached_property
    def runs_autograd(self) -> bool:
        """Whether it, or a helper that it names, calls the autograd engine. Read once helpers are defined."""
        return _runs_autograd(self._function, set())

    def is_closed(self) -> bool:
        """Whether it reaches only torch and constants."""
        return self._extent is _Extent.TORCH and self.finds_no_tensor()

    def finds_no_tensor(self) -> bool:
        """Whether it reaches only constants and numerical libraries, still."""
        if self._extent is _Extent.ANYTHING:
            return False
        # Loops, since generators would double the cost.
        for function, code in self._codes.items():
            if function.__code__ is not code:
                return False
        for namespace, name, value in self._globals:  # noqa: SIM110
            if namespace.get(name, _BUILTIN) is not value:
                return False
        return True

    def _read(self, function: Any) -> _Extent:
        if type(function) is not types.FunctionType or function.__closure__:
            return _Extent.ANYTHING
        if function in self._codes:
            return _Extent.TORCH
        self._codes[function] = function.__code__
        steps = list(instructions(function.__code__))
        if any(step.opname in ("IMPORT_NAME", "STORE_GLOBAL") for step in steps):
            return _Extent.ANYTHING
        loaded = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
        found = {name: function.__globals__.get(name, _BUILTIN) for name in loaded}
        self._globals += [(function.__globals__, name, value) for name, value in found.items()]
        return max(map(self._extent_of, found, found.values()), default=_Extent.TORCH)

    def _extent_of(self, name: str, value: Any) -> _Extent:
        if value is _BUILTIN:
            return _BUILTINS.get(name, _Extent.ANYTHING)
        if isinstance(value, types.ModuleType):
            return _PACKAGES.get(value.__name__.partition(".")[0], _Extent.ANYTHING)
        if not isinstance(value, (types.FunctionType, types.BuiltinFunctionType)):
            return _Extent.TORCH if type(value) in CONSTANT_TYPES else _Extent.ANYTHING
        # A method, or a wrapper that a library made, could hold anything.
        if getattr(value, "__closure__", None) or "Tensor" in value.__qualname__:
            return _Extent.ANYTHING
        package = (value.__module__ or "").partition(".")[0]
        if package in _PACKAGES:
            return _PACKAGES[package]
        return _Extent.ANYTHING if _holds_values(value) else self._read(value)


def _holds_values(helper: Any) -> bool:
    if not isinstance(helper, types.FunctionType):
        return True
    defaults = [*(helper.__defaults__ or ()), *(helper.__kwdefaults__ or {}).values()]
    return bool(vars(helper)) or any(type(default) not in CONSTANT_TYPES for default in defaults)


def _names_in(code: types.CodeType) -> frozenset[str]:
    return frozenset(step.argval for step in instructions(code) if step.opcode in dis.hasname)


def instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from instructions(constant)


def _runs_autograd(value: Any, seen: set[int]) -> bool:
    if value is torch.autograd.grad or value is torch.autograd.backward:
        return True
    function = getattr(value, "__func__", value) if isinstance(value, _METHODS) else value
    if type(function) is not types.FunctionType or id(function) in seen:
        return False
    seen.add(id(function))
    if function.__globals__.get("__name__", "").partition(".")[0] in ("torch", "torchrules"):
        return _runs_autograd(vars(function).get("__wrapped__"), seen)  # As under @torch.enable_grad().
    names = _names_in(function.__code__)
    if "backward" in names or {"autograd", "grad"} <= names:
        return True
    reached = [function.__globals__.get(name) for name in names]
    reached += [*split_function(function)[1].values(), vars(function).get("__wrapped__")]
    reached += [value.__self__] if isinstance(value, types.MethodType) else []
    owners = [owner for owner in reached if isinstance(owner, (type, types.ModuleType))]
    reached += [inspect.getattr_static(owner, name, None) for owner in owners for name in names - {"apply"}]
    return any(_runs_autograd(other, seen) for other in reached)
