"""Prove from its bytecode that a function reaches only torch's ops, its arguments and immutable constants.

The proof is an allow-list, and only ever an optimisation: what fails it is watched, and compiled code runs it
as Python. It rests on facts, such as the value of a global, which `holds` checks again.
"""

import builtins
import dataclasses
import enum
import functools
import inspect
import numbers
import types
from typing import Any

import torch
from torch import Tensor

from torchrules._rule.markers import MARK, keep
from torchrules._rule.reading.bytecode import Facts, Step, read_code
from torchrules._rule.reading.ops import SMOOTH, WRONG_IN_BATCHES, OpKind, kind_of, op_of
from torchrules._rule.reading.packages import is_library
from torchrules._rule.reading.plain_numbers import isinstance_of_number
from torchrules._rule.reading.search import ATOMS
from torchrules._rule.reading.slots import SYMBOLS
from torchrules._structures import transforms
from torchrules._structures.layout import Branch, Constant, Node, walk
from torchrules._torch import op_schemas
from torchrules._words import word_set


class Does(enum.IntEnum):
    """The most that a function may do. Each level allows all that those before it do."""

    #: Ops that keep every history. Not even a higher derivative needs them watched.
    SMOOTH = 0
    #: Any op that only computes tensors.
    OPS = 1
    #: Also turns tensors into Python numbers. Up to here the function is *closed*.
    NUMBERS = 2
    #: Also uses autograd, autocast, NumPy's ufuncs or other rules, but keeps no state. It is *pure*.
    PURE = 3
    #: Also draws from torch's generators.
    RANDOM = 4
    ANYTHING = 5


_LEVELS = {
    OpKind.METADATA: Does.SMOOTH,
    OpKind.PLAIN: Does.OPS,
    OpKind.NUMBERS: Does.NUMBERS,
    OpKind.MEMORY: Does.PURE,
    OpKind.ADDRESS: Does.PURE,
    OpKind.AUTOGRAD: Does.PURE,
    OpKind.RANDOM: Does.RANDOM,
    OpKind.UNKNOWN: Does.ANYTHING,
}
_BUILTINS = word_set("""
    abs all any bool dict divmod enumerate int isinstance len list max min pow range reversed slice sorted sum
    tuple zip
""")
_KNOWN = {
    **{id(getattr(builtins, name)): Does.SMOOTH for name in _BUILTINS},
    id(isinstance_of_number): Does.SMOOTH,
    **dict.fromkeys(map(id, (keep, torch.finfo, torch.iinfo, torch.Size, torch.is_tensor)), Does.SMOOTH),
    **dict.fromkeys(map(id, (float, complex, round, Tensor)), Does.NUMBERS),
    **dict.fromkeys(map(id, (torch.no_grad, torch.enable_grad, torch.autocast, torch.vmap)), Does.PURE),
    **dict.fromkeys(map(id, (torch.func.grad, torch.func.vjp, torch.func.jvp)), Does.PURE),
    **dict.fromkeys(map(id, (transforms.grad, transforms.vjp, transforms.jvp)), Does.PURE),
}
_IMMUTABLE = (
    *(type(None), type(...), numbers.Number, str, bytes, range, enum.Enum),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.finfo, *SYMBOLS),
)
_MUTATORS = {*dir(list), *dir(dict)} - {*dir(tuple), *dir(types.MappingProxyType)}
_PLAIN_LOOKUPS: Any = (object.__getattribute__, types.SimpleNamespace.__getattribute__, type.__getattribute__)


class Proof(Facts):
    """What one function, with the helpers that it names, may do."""

    def __init__(self, function: Any) -> None:
        super().__init__()
        #: The attributes that it reads from its arguments and from what it computes.
        self.attributes: set[str] = set()
        #: The rules that it applies.
        self.rules: list[Any] = []
        #: The constants that it reads from outside, apart from a library's.
        self.settings: list[Any] = []
        #: Whether it reads such a constant, or a function that was chosen by assigning it.
        self.reads_settings = False
        #: Whether it may call `keep`.
        self.keeps = False
        #: Whether it may change a list or a dict that it is given.
        self.may_mutate = False
        #: For a derivative, what its graph showed in each form of call that must always run the same ops.
        self.linearity: dict[Any, Any] = {}
        self._seen: list[Any] = []
        self.does = max([self._value(function), *map(_level_of_attribute, self.attributes)])
        self.may_mutate |= not self.attributes.isdisjoint(_MUTATORS)
        self.is_closed = self.does <= Does.NUMBERS
        self.may_read_settings = self.reads_settings or not self.is_closed
        if self.does is Does.ANYTHING:
            self.facts.clear()  # That verdict is safe whatever changes.

    def _value(self, value: Any) -> Does:
        """What the function may do with this value in its hands."""
        if id(value) in _KNOWN:
            self.keeps |= value is keep
            return _KNOWN[id(value)]
        if is_immutable(value):
            return Does.SMOOTH
        if isinstance(value, type) and issubclass(value, Exception) and is_library(value.__module__):
            return Does.SMOOTH
        if isinstance(value, type) and is_record(value):  # Making one hands out the defaults of its fields.
            return self._value(_defaults_of(value))
        if type(value) is tuple:
            return max(map(self._value, value))
        if isinstance(value, types.MethodType):
            return self._function(value.__func__, value.__self__)
        if op_schemas.is_operator(value):  # One that is not aten's is compiled as an op too.
            return min(_LEVELS[op_of(value).kind], Does.RANDOM)
        if type(value).__name__ == "ufunc":
            return Does.PURE
        is_builtin = isinstance(value, (types.BuiltinFunctionType, types.MethodDescriptorType))
        if not is_builtin and type(value) is not types.FunctionType:
            return Does.ANYTHING
        if "_applies" in getattr(value, "__dict__", ()):
            self.rules.append(value._applies)
            return Does.PURE
        home = value.__globals__.get("__name__", "") if not is_builtin else getattr(value, "__module__", None)
        if home in ("math", "cmath"):
            return Does.NUMBERS
        if home and home.partition(".")[0] == "torch":
            return Does.ANYTHING if hasattr(value, "__wrapped__") else _level_of(*op_of(value))
        return Does.ANYTHING if is_builtin else self._function(value)

    def _function(self, function: Any, *owner: Any) -> Does:
        """What a Python function may do. With `owner`, it is a method that is bound to that."""
        if type(function) is not types.FunctionType or vars(function).keys() - {MARK}:
            return Does.ANYTHING
        identity = (id(function), *map(id, owner))
        if identity in self._seen:
            return Does.SMOOTH
        self._seen.append(identity)
        code = self.attribute(function, "__code__")
        cells = dict(zip(code.co_freevars, function.__closure__ or ()))
        bound = dict(zip(code.co_varnames[: code.co_argcount], owner))
        read = read_code(code, frozenset({*cells, *bound}))
        if read.has_effects or len(bound) < len(owner):
            return Does.ANYTHING
        self.attributes |= read.attributes
        self.may_mutate |= read.may_mutate
        self.note_code(read)
        keywords = function.__kwdefaults__ or {}
        defaults = [self.attribute(function, "__defaults__")] if function.__defaults__ else []
        defaults += [self.note(keywords.get, name) for name in keywords]
        levels = [Does.SMOOTH, *map(self._value, defaults)]
        for is_global, name, path in read.chains:
            try:
                if is_global:
                    value = self.note(function.__globals__.get, name)
                    value = value if name in function.__globals__ else getattr(builtins, name)
                elif name in bound:
                    value = bound[name]
                else:
                    value = self.attribute(cells[name], "cell_contents")
                levels.append(self._chain(name, value, path))
            except (AttributeError, LookupError, ValueError):  # It is not defined yet, or is computed.
                return Does.ANYTHING
        return max(levels)

    def _chain(self, name: Any, value: Any, path: tuple[Step, ...]) -> Does:
        """What the code may do with the value that a chain of plain lookups leads to."""
        owner = None
        for at, (step, key) in enumerate(path):
            if is_immutable(value) or inspect.isroutine(value):
                self.attributes.update(key for step, key in path[at:] if step == "attribute")
                break
            owner, name = value, key
            if step == "item" and type(value) in (dict, list, tuple):
                value = self.note(value.__getitem__, key)
            elif step == "attribute" and _is_stored(value, key):
                value = self.attribute(value, key)
            else:
                return Does.ANYTHING
        is_a_librarys = isinstance(owner, types.ModuleType) and owner.__name__ in ("torch", "math", "numpy")
        if not is_a_librarys and (is_immutable(value) or type(value) is tuple):
            self.settings.append(value)
        is_librarys = isinstance(owner, types.ModuleType) and is_library(owner.__name__)
        self.reads_settings |= not (is_librarys or is_definition(name, value))
        return self._value(value)


def is_definition(name: Any, value: Any) -> bool:
    """Whether the value is a module, or a class or a function under its own name."""
    value = value.__func__ if isinstance(value, (staticmethod, classmethod)) else value
    is_named = inspect.isroutine(value) or isinstance(value, type)
    return isinstance(value, types.ModuleType) or (is_named and getattr(value, "__name__", None) == name)


def is_plain_data(node: Node) -> bool:
    """Whether a structure is made only of tensors, immutable constants, built-in containers and records."""
    for part in walk(node):
        if isinstance(part, Branch):
            if not is_container(part):
                return False
        elif isinstance(part, Constant) and not is_immutable(part.value):
            return False
    return True


def is_container(node: Branch) -> bool:
    """Whether this part of a structure runs no user's code, and holds nothing but its children."""
    has_plain_keys = node.cls is not dict or all(
        type(key) is str or is_immutable(key) for _, key in node.keys
    )
    return has_plain_keys and is_container_type(node.cls)


def is_container_type(cls: type | None) -> bool:
    """Whether using an instance of the class runs no user's code."""
    return cls in (tuple, list, dict, types.SimpleNamespace) or (cls is not None and is_record(cls))


def is_record(cls: type) -> bool:
    """Whether it is a named tuple or a dataclass with nothing but fields, so that using one runs no user's code."""
    # The cache must not keep every class alive that a rule names.
    return (hasattr(cls, "__dataclass_fields__") or issubclass(cls, tuple)) and _has_only_fields(cls)


@functools.lru_cache(maxsize=256)
def _has_only_fields(cls: type) -> bool:
    is_dataclass = dataclasses.is_dataclass(cls)
    if not is_dataclass and not hasattr(cls, "_fields"):
        return False
    fields = [field.name for field in dataclasses.fields(cls)] if is_dataclass else cls._fields  # type: ignore[attr-defined]
    if is_dataclass and any(f.default_factory is not dataclasses.MISSING for f in dataclasses.fields(cls)):
        return False
    return all(
        name in fields or name == "__annotate_func__" or (name.startswith("_") and not _is_written(member))
        for base in cls.__mro__
        if base not in (object, tuple)
        for name, member in vars(base).items()
    )


def _defaults_of(record: Any) -> tuple[Any, ...]:
    if not dataclasses.is_dataclass(record):
        return tuple(record._field_defaults.values())
    return tuple(f.default for f in dataclasses.fields(record) if f.default is not dataclasses.MISSING)


def _is_written(member: Any) -> bool:
    """Whether it is code from a source file other than the standard library's generators of records."""
    code = getattr(inspect.unwrap(getattr(member, "__func__", member)), "__code__", None)
    home = getattr(getattr(member, "__func__", member), "__globals__", {}).get("__name__")
    is_generated = (
        code is None or code.co_filename == "<string>" or home in ("collections", "dataclasses", "enum")
    )
    return isinstance(member, property) or not (is_generated or isinstance(member, classmethod))


def is_immutable(value: Any) -> bool:
    """Whether nothing about the value can change, and using it runs no user's code."""
    if type(value) in ATOMS:
        return True
    if type(value) in (tuple, torch.Size):
        return ATOMS.issuperset(map(type, value)) or all(map(is_immutable, value))
    if not isinstance(value, _IMMUTABLE):
        return False
    # A user's enum, or subclass of float, may have attributes and methods of its own.
    own = [base for base in type(value).__mro__ if not is_library(base.__module__)]
    members = value.__class__.__members__ if isinstance(value, enum.Enum) else ()
    return not own or (
        all(
            name in members or (name[0] == "_" and not _is_written(m))
            for base in own
            for name, m in vars(base).items()
        )
        and all(name[0] == name[-1] == "_" for name in getattr(value, "__dict__", ()))
        and (not isinstance(value, enum.Enum) or is_immutable(value.value))
    )


def _is_stored(owner: Any, name: str) -> bool:
    """Whether reading the attribute runs no code of the user's."""
    if isinstance(owner, types.ModuleType) or op_schemas.is_operator(owner):
        home = getattr(owner, "__name__", "").partition(".")[0]
        is_ours = home in ("torch", "torchrules") or op_schemas.is_operator(owner)
        return is_ours or (type(owner) is types.ModuleType and name in vars(owner))
    if isinstance(owner, Tensor) or type(owner).__getattribute__ not in _PLAIN_LOOKUPS:
        return False
    member = inspect.getattr_static(owner, name)
    plain = (types.FunctionType, staticmethod, classmethod, types.MemberDescriptorType)
    return isinstance(member, plain) or not hasattr(type(member), "__get__")


def _level_of(name: str, kind: OpKind) -> Does:
    if name in WRONG_IN_BATCHES:
        return Does.PURE  # Only a watcher can mend it.
    if name == "storage_offset":
        return Does.ANYTHING  # No graph is guarded on it.
    return Does.SMOOTH if kind is OpKind.PLAIN and name in SMOOTH else _LEVELS[kind]


def _level_of_attribute(name: str) -> Does:
    if name.startswith("_") or name in ("grad", "grad_fn", "is_leaf"):
        return Does.ANYTHING
    return _level_of(name, kind_of(name)) if hasattr(Tensor, name) else Does.SMOOTH
