"""Reflection that Dynamo cannot trace by itself: identities, attributes, closure cells.

Each function here does the plain Python thing, and under Dynamo has its twin in `traced_reflection`
do the same to the tracer's symbolic objects.
"""

import collections
import types
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torch.compiler import is_dynamo_compiling

from torchrules._torch.anatomy import (
    default_names,
    empty_tables,
    is_global,
    named,
    slots_of,
    stored_attributes,
    template_of,
)

T = TypeVar("T")


def symbolically(twin: str, *args: Any) -> Any:
    # Imported here because importing Dynamo takes a second.
    from torchrules._torch.traced_reflection import call_twin

    return call_twin(twin, args)


def identify(obj: object, classify: Callable[[type], str]) -> tuple[str, str, int]:
    """`classify` of the object's type, the type's name, and an `id` on which Dynamo does not guard."""
    if is_dynamo_compiling():
        return symbolically("identify", obj, classify)  # type: ignore[no-any-return]
    cls = type(obj)
    return classify(cls), cls.__name__, id(obj)


def identify_each(objects: Sequence[Any], classify: Callable[[type], str]) -> Sequence[tuple[str, str, int]]:
    if is_dynamo_compiling():
        return symbolically("identify_each", objects, classify)  # type: ignore[no-any-return]
    return [(classify(type(obj)), type(obj).__name__, id(obj)) for obj in objects]


def untraced(function: Callable[..., T], *args: Any) -> T:
    """Run `function` for real, even while tracing: on fake tensors, and to a result made of literals.

    Unlike `assume_constant_result`, this sees into named tuples, and guards on symbolic numbers.
    """
    if is_dynamo_compiling():
        return symbolically("untraced", function, *args)  # type: ignore[no-any-return]
    return function(*args)


def attributes(obj: object) -> dict[str, Any]:
    """What is stored on the instance, in its `__dict__` or slots. Runs no `__getattr__` or property."""
    if is_dynamo_compiling():
        return symbolically("attributes", obj)  # type: ignore[no-any-return]
    return stored_attributes(obj)


def set_attributes(obj: object, values: dict[str, Any]) -> None:
    """The inverse of `attributes`. Runs no `__setattr__` or property."""
    if is_dynamo_compiling():
        symbolically("set_attributes", obj, values)
        return
    cls: Any = type(obj)
    if not (slots := slots_of(cls)) and values:
        object.__getattribute__(obj, "__dict__").update(values)
        return
    for name, value in values.items():
        if name in slots:
            slots[name].__set__(obj, value)
        else:
            object.__getattribute__(obj, "__dict__")[name] = value


def split_module(module: object) -> tuple[tuple[str, ...], dict[str, Any]]:
    """The names of its empty tables of hooks, which are most of a module; and its other attributes."""
    if is_dynamo_compiling():
        return symbolically("split_module", module)  # type: ignore[no-any-return]
    found = stored_attributes(module)
    empty = empty_tables(found)
    for name in empty:
        del found[name]
    return empty, found


def add_empty_tables(module: object, names: tuple[str, ...]) -> None:
    if is_dynamo_compiling():
        symbolically("add_empty_tables", module, names)
    else:
        vars(module).update({name: collections.OrderedDict() for name in names})


def new_namespace(cls: Any) -> Any:
    if is_dynamo_compiling():
        return symbolically("new_namespace", cls)
    return types.SimpleNamespace.__new__(cls)


def split_function(function: Any) -> tuple[Any, dict[tuple[str, str], Any]]:
    """A template, and the values that make it this function. No values: the function is a constant."""
    if is_dynamo_compiling():
        return symbolically("split_function", function)  # type: ignore[no-any-return]
    code, defaults = function.__code__, function.__defaults__ or ()
    parts = {}
    if function.__closure__ and is_global(function):
        return None, {}
    for name, cell in zip(code.co_freevars, function.__closure__ or ()):
        try:
            parts["cell", name] = cell.cell_contents
        except ValueError:  # Not assigned yet.
            continue
    for name, value in zip(default_names(code, len(defaults)), defaults):
        parts["default", name] = value
    for name, value in (function.__kwdefaults__ or {}).items():
        parts["keyword default", name] = value
    if not parts:
        return None, parts
    for name, value in vars(function).items():
        parts["attribute", name] = value
    return template_of(code, function.__globals__), parts


def join_function(template: Any, keys: Sequence[tuple[str, str]], values: Sequence[Any]) -> Any:
    if is_dynamo_compiling():
        return symbolically("join_function", template, keys, values)
    code, parts = template.__code__, dict(zip(keys, values))
    cells = tuple(
        types.CellType(parts["cell", name]) if ("cell", name) in parts else types.CellType()
        for name in code.co_freevars
    )
    defaults = tuple(named(parts, "default").values())
    function = types.FunctionType(code, template.__globals__, None, defaults or None, cells)
    function.__kwdefaults__ = named(parts, "keyword default") or None
    vars(function).update(named(parts, "attribute"))
    return function


def split_method(method: Any) -> tuple[Any, Any]:
    """Its function, or its name if it is built in; and what it is bound to."""
    if is_dynamo_compiling():
        return symbolically("split_method", method)  # type: ignore[no-any-return]
    return getattr(method, "__func__", None) or method.__name__, method.__self__


def bind(function: Any, owner: object) -> Any:
    if is_dynamo_compiling():
        return symbolically("bind", function, owner)
    return types.MethodType(function, owner)
