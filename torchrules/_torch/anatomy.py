"""How Python lays out objects and functions: what `reflection` and its traced twins both go by."""

import collections
import functools
import sys
import types
import weakref
from typing import Any, TypeVar

from torch import Tensor

T = TypeVar("T")

_templates: weakref.WeakValueDictionary[tuple[int, int], types.FunctionType] = weakref.WeakValueDictionary()


class Lifted(int):
    """The position of a symbolic number among those that were taken out of a value, in that number's place."""


class LiftedSize(Lifted):
    """The same for a `torch.Size`, which a graph passes on as a tuple."""


def is_thin(cls: type[Tensor]) -> bool:
    """Whether a tensor class only adds Python to ordinary tensors, so that any tensor can be viewed as one."""
    return cls.__torch_dispatch__ is Tensor.__torch_dispatch__


@functools.lru_cache(maxsize=1024)
def slots_of(cls: Any) -> dict[str, Any]:
    return {
        name: member
        for base in reversed(cls.__mro__)
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    }


def stored_attributes(obj: object) -> dict[str, Any]:
    cls: Any = type(obj)
    found = dict(object.__getattribute__(obj, "__dict__")) if cls.__dictoffset__ else {}
    for name, slot in slots_of(cls).items():
        try:
            found[name] = slot.__get__(obj)
        except AttributeError:
            continue
    return found


def is_hook_table(name: str) -> bool:
    """Whether a module keeps hooks under this name."""
    return name.startswith("_") and "_hooks" in name


def empty_tables(attributes: dict[str, Any]) -> tuple[str, ...]:
    """The names of a module's tables of hooks that are empty."""
    table = collections.OrderedDict
    return tuple(
        [
            name
            for name, value in attributes.items()
            if type(value) is table and not value and is_hook_table(name)
        ]
    )


def template_of(code: types.CodeType, namespace: dict[str, Any]) -> types.FunctionType:
    """The one function with this code and these globals that has captured nothing."""
    key = id(code), id(namespace)
    template = _templates.get(key)
    if template is None:
        cells = tuple(types.CellType(None) for _ in code.co_freevars)
        template = _templates[key] = types.FunctionType(code, namespace, closure=cells)
    return template


def with_globals(function: Any, namespace: dict[str, Any]) -> types.FunctionType:
    """A copy of a function that looks its globals up in another namespace."""
    copy = types.FunctionType(function.__code__, namespace, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def is_global(function: types.FunctionType) -> bool:
    """Whether its name leads to it, as for a decorated function. Its cells are then as good as globals."""
    found: Any = sys.modules.get(function.__module__)
    for name in function.__qualname__.split("."):
        found = getattr(found, "__dict__", {}).get(name)
    return found is function


def default_names(code: types.CodeType, count: int) -> tuple[str, ...]:
    return code.co_varnames[code.co_argcount - count : code.co_argcount]


def named(parts: dict[tuple[str, Any], T], step: str) -> dict[Any, T]:
    return {key[1]: value for key, value in parts.items() if key[0] == step}
