"""Notice when anything that a compiled rule's code refers to has changed.

Dynamo does not read a rule's methods, so it has no guard on their helpers, globals or class attributes.
"""

import dis
import functools
import sys
import sysconfig
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from torchrules._rule.markers import is_opaque
from torchrules._rule.reading.closed_code import instructions
from torchrules._torch.eager import version

_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_GROWS = frozenset({"append", "extend", "add", "update", "setdefault"})
_LARGEST_CONTAINER = 256
_MISSING = object()


class Snapshot:
    """What `roots` reach, following only the names that their code mentions."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self._facts: list[tuple[Callable[[], Any], Any]] = []
        self._seen: dict[tuple[int, int], Any] = {}
        roots = list(roots)
        self._homes = {
            getattr(root, "__module__", "").partition(".")[0] for root in roots if isinstance(root, type)
        }
        for root in roots:
            self._visit(root, _Reader(None))

    def unchanged(self) -> bool:
        for read, was in self._facts:
            now = read()
            if now is not was and not (type(now) is type(was) and type(was) in _BY_VALUE and now == was):
                return False
        return True

    def _hold(self, read: Callable[[], Any], reader: "_Reader") -> None:
        value = read()
        self._facts.append((read, value))
        self._visit(value, reader)

    def _visit(self, value: Any, reader: "_Reader") -> None:
        key = id(value), 0 if isinstance(value, (types.FunctionType, torch.Tensor)) else id(reader)
        if type(value) in _BY_VALUE or key in self._seen:
            return
        self._seen[key] = value, reader
        if isinstance(value, torch.Tensor):
            self._hold(lambda: version(value), reader)
            self._hold(lambda: value.requires_grad, reader)
        elif isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif isinstance(value, (staticmethod, classmethod, types.MethodType)):
            self._visit(value.__func__, reader)
            self._visit_owner(getattr(value, "__self__", None), value.__func__)
        elif isinstance(value, functools.partial):
            self._visit((value.func, *value.args, *value.keywords.values()), reader)
        elif isinstance(value, (tuple, list, dict)):
            self._visit_container(value, reader)
        elif isinstance(value, torch.nn.Module):
            self._visit(
                (*value.parameters(recurse=False), *value.buffers(recurse=False), *value.children()), reader
            )
            self._visit(types.MethodType(type(value).forward, value), reader)
            self._hold(lambda: value.training, reader)
            self._visit_attributes(value, reader)
        elif not isinstance(value, (type, types.ModuleType)) or self._is_users(value):
            self._visit_attributes(value, reader)

    def _visit_function(self, function: types.FunctionType) -> None:
        self._visit(getattr(function, "__wrapped__", None), _Reader(None))
        if is_opaque(function) or not self._is_users(function):
            return  # An opaque method runs afresh each time.
        reader = _Reader(function.__code__)
        self._hold(lambda: function.__code__, reader)
        self._visit(function.__defaults__, reader)
        self._visit_names(function.__globals__, reader)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            if name not in reader.writes:
                self._hold(functools.partial(_content_of, cell), reader)

    def _visit_owner(self, owner: Any, function: Any) -> None:
        if owner is not None and isinstance(function, types.FunctionType) and not is_opaque(function):
            self._visit_attributes(owner, _Reader(function.__code__))

    def _visit_attributes(self, value: Any, reader: "_Reader") -> None:
        cls = value if isinstance(value, type) else type(value)
        holders = [base for base in cls.__mro__ if self._is_users(base)]
        if not isinstance(value, type) and cls.__dictoffset__:
            self._visit_names(object.__getattribute__(value, "__dict__"), reader)
        for holder in holders:
            self._visit_names(vars(holder), reader)
            if "apply" in reader.reads or reader.is_root:  # Another rule, or this one.
                self._visit(
                    tuple(
                        m for m in vars(holder).values() if isinstance(m, (staticmethod, types.FunctionType))
                    ),
                    reader,
                )
                self._visit(
                    tuple(m.__get__(None, cls) for m in vars(holder).values() if isinstance(m, classmethod)),
                    reader,
                )
            elif "__call__" in vars(holder) and not isinstance(value, type):
                self._visit(types.MethodType(vars(holder)["__call__"], value), reader)

    def _visit_names(self, namespace: Mapping[str, Any], reader: "_Reader") -> None:
        for name in reader.reads - reader.writes:
            value = namespace.get(name, _MISSING)
            # A method is swapped by its class, which tells us; tools such as the doctor only wrap it.
            if value is not _MISSING and name not in ("apply", "forward"):
                self._hold(functools.partial(namespace.get, name, _MISSING), reader)

    def _visit_container(self, container: Any, reader: "_Reader") -> None:
        if isinstance(container, tuple):
            for item in container:
                self._visit(item, reader)
        elif len(container) <= _LARGEST_CONTAINER:
            if not reader.mutates:
                self._hold(container.__len__, reader)
            for key in list(container) if isinstance(container, dict) else range(len(container)):
                if not (reader.mutates and type(container[key]) is int):  # Likely the code's own counter.
                    self._hold(functools.partial(_item_of, container, key), reader)

    def _is_users(self, value: Any) -> bool:
        name = (
            value.__name__
            if isinstance(value, types.ModuleType)
            else getattr(value, "__module__", None) or ""
        )
        package = name.partition(".")[0]
        if package in ("torch", "torchrules") or package in sys.stdlib_module_names:
            return False
        file = getattr(sys.modules.get(name), "__file__", None) or ""
        return package in self._homes or not file.startswith(_INSTALLED)


_BY_VALUE = frozenset({int, float, bool, complex, str, bytes, type(None), types.CodeType, torch.dtype})


class _Reader:
    """The names that a piece of code reads and writes."""

    def __init__(self, code: types.CodeType | None) -> None:
        self.is_root = code is None
        steps = list(instructions(code)) if code else []
        named = [step for step in steps if step.opcode in dis.hasname or step.opcode in dis.hasfree]
        self.reads = {step.argval for step in named}
        self.writes = {step.argval for step in named if step.opname.startswith("STORE_")}
        self.mutates = bool(self.reads & _GROWS) or any(step.opname == "STORE_SUBSCR" for step in steps)


def _content_of(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


def _item_of(container: Any, key: Any) -> Any:
    try:
        return container[key]
    except LookupError:
        return _MISSING
