"""Tell from a function's bytecode that it can reach nothing but its arguments and torch."""

import dis
import functools
import inspect
import types
from collections.abc import Iterator
from typing import Any

import torch

from torchrules._torch.reflection import split_function

_METHODS = (types.MethodType, staticmethod, classmethod)
_HARMLESS_BUILTINS = frozenset({"abs", "isinstance", "len", "max", "min", "range", "sum", "tuple", "zip"})


class Reach:
    """Most small rules are closed in this way, and then need no watching op by op."""

    def __init__(self, function: Any) -> None:
        self._function = function
        #: Every name and attribute that the code mentions.
        self.names: frozenset[str] = frozenset()
        self._globals: list[tuple[str, Any]] | None = None
        if not hasattr(function, "__code__"):
            return
        steps = list(instructions(function.__code__))
        self.names = frozenset(step.argval for step in steps if step.opcode in dis.hasname)
        if type(function) is not types.FunctionType or function.__closure__:
            return
        self._namespace = function.__globals__
        loaded = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
        found = [(name, self._namespace.get(name)) for name in loaded]
        if not any(step.opname == "IMPORT_NAME" for step in steps) and all(_is_safe(*pair) for pair in found):
            self._globals = found
            self.names |= {getattr(value, "__name__", "") for _, value in found}

    @functools.cached_property
    def runs_autograd(self) -> bool:
        """Whether it, or a helper that it names, calls the autograd engine. Read once helpers are defined."""
        return _runs_autograd(self._function, set())

    def is_closed(self) -> bool:
        if self._globals is None:
            return False
        for name, value in self._globals:  # noqa: SIM110 (a generator would double the cost)
            if self._namespace.get(name) is not value:
                return False
        return True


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
    names = {step.argval for step in instructions(function.__code__) if step.opcode in dis.hasname}
    if "backward" in names or {"autograd", "grad"} <= names:
        return True
    reached = [function.__globals__.get(name) for name in names]
    reached += [*split_function(function)[1].values(), vars(function).get("__wrapped__")]
    reached += [value.__self__] if isinstance(value, types.MethodType) else []
    owners = [owner for owner in reached if isinstance(owner, (type, types.ModuleType))]
    reached += [inspect.getattr_static(owner, name, None) for owner in owners for name in names - {"apply"}]
    return any(_runs_autograd(other, seen) for other in reached)


def _is_safe(name: str, value: Any) -> bool:
    if value is None:
        return name in _HARMLESS_BUILTINS
    if isinstance(value, (types.FunctionType, types.BuiltinFunctionType)):
        # A method or a wrapper that torch made could hold anything.
        is_bare = not getattr(value, "__closure__", None) and "Tensor" not in value.__qualname__
        return is_bare and (value.__module__ or "").partition(".")[0] == "torch"
    return isinstance(value, types.ModuleType) and value.__name__.partition(".")[0] == "torch"
