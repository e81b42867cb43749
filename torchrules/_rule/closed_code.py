"""Tell from a function's bytecode that it can reach nothing but its arguments and torch."""

import dis
import types
from collections.abc import Iterator
from typing import Any

_HARMLESS_BUILTINS = frozenset({"abs", "isinstance", "len", "max", "min", "range", "sum", "tuple", "zip"})


class Reach:
    """Most small rules are closed in this way, and then need no watching op by op."""

    def __init__(self, function: Any) -> None:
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


def _is_safe(name: str, value: Any) -> bool:
    if value is None:
        return name in _HARMLESS_BUILTINS
    if isinstance(value, (types.FunctionType, types.BuiltinFunctionType)):
        # A method or a wrapper that torch made could hold anything.
        is_bare = not getattr(value, "__closure__", None) and "Tensor" not in value.__qualname__
        return is_bare and (value.__module__ or "").partition(".")[0] == "torch"
    return isinstance(value, types.ModuleType) and value.__name__.partition(".")[0] == "torch"
