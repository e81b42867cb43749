"""The places outside its own frame that some code may read, found by following the names that it mentions."""

import functools
import sys
import types
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from torchrules._structures.classes import classify

ABSENT = object()
#: Their state is not where a user's forward leaves anything.
_FOREIGN = sys.stdlib_module_names | {"torch", "torchrules", "numpy", "scipy"}
#: In a larger container only the keys that are mentioned count, so that a vocabulary costs nothing.
_MOST_ITEMS = 256


class Place(NamedTuple):
    """An item of a dict or a namespace, an attribute of a class, or the contents of a closure's cell."""

    owner: Any
    key: Any

    def get(self) -> Any:
        if isinstance(self.owner, types.CellType):
            with suppress(ValueError):  # It is empty.
                return self.owner.cell_contents
            return ABSENT
        return (vars(self.owner) if isinstance(self.owner, type) else self.owner).get(self.key, ABSENT)

    def set(self, value: Any) -> None:
        if isinstance(self.owner, dict):
            if value is ABSENT:
                self.owner.pop(self.key, None)
            else:
                self.owner[self.key] = value
            return
        name = self.key if isinstance(self.owner, type) else "cell_contents"
        if value is not ABSENT:
            setattr(self.owner, name, value)
        elif self.get() is not ABSENT:
            delattr(self.owner, name)


def reachable(roots: list[object], names: set[str]) -> list[tuple[Place, Any]]:
    """Each place with its value, or `ABSENT`. `names` grows by those that the functions on the way mention."""
    while True:  # A helper may name an attribute of an object that was passed before the helper was reached.
        known = len(names)
        found = list(_walk(list(roots), names))
        if len(names) == known:
            return found


def _walk(pending: list[Any], names: set[str]) -> Iterator[tuple[Place, Any]]:
    seen = {}
    while pending:
        obj = pending.pop()
        if id(obj) in seen or _is_foreign(obj):
            continue
        seen[id(obj)] = obj
        pending += _contents(obj)
        for place in _places_in(obj, names):
            value = place.get()
            yield place, value
            if value is not ABSENT:
                pending.append(value)


def _is_foreign(obj: object) -> bool:
    if isinstance(obj, types.ModuleType):
        return obj.__name__.partition(".")[0] in _FOREIGN
    return isinstance(obj, type) and obj.__module__.partition(".")[0] in _FOREIGN


def _contents(obj: Any) -> list[Any]:
    """What it leads to without a place in between."""
    if isinstance(obj, types.MethodType):
        return [obj.__func__, obj.__self__]
    if isinstance(obj, (staticmethod, classmethod)):
        return [obj.__func__]
    if isinstance(obj, property):
        return [obj.fget]
    if isinstance(obj, functools.partial):
        return [obj.func, obj.args, obj.keywords]
    if isinstance(obj, types.FunctionType):
        return [obj.__defaults__, obj.__kwdefaults__, vars(obj).get("__wrapped__")]
    if isinstance(obj, type):
        return list(obj.__bases__)
    if isinstance(obj, (list, tuple)):
        return list(obj[:_MOST_ITEMS])
    return [type(obj)]


def _places_in(obj: Any, names: set[str]) -> Iterator[Place]:
    if isinstance(obj, types.FunctionType):
        if obj.__globals__.get("__name__", "").partition(".")[0] in _FOREIGN:
            return
        mentioned = _mentioned_in(obj.__code__)
        names |= {*mentioned, *obj.__code__.co_freevars}
        yield from (Place(obj.__globals__, name) for name in mentioned)
        yield from map(Place, obj.__closure__ or (), obj.__code__.co_freevars)
    if isinstance(obj, dict):
        yield from (Place(obj, key) for key in (names.union(obj) if len(obj) <= _MOST_ITEMS else names))
    elif isinstance(obj, type):
        yield from (Place(obj, name) for name in names)
    elif isinstance(namespace := _namespace_of(obj), dict):
        yield from (Place(namespace, name) for name in names)


def _namespace_of(obj: object) -> object:
    """Without running a `__getattr__`. A tensor's attributes are not followed."""
    if classify(type(obj)) != "tensor":
        with suppress(AttributeError, ReferenceError):
            return type(obj).__getattribute__(obj, "__dict__")
    return None


@functools.lru_cache(maxsize=1024)
def _mentioned_in(code: types.CodeType) -> frozenset[str]:
    nested = (_mentioned_in(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return frozenset(code.co_names).union((each for each in code.co_consts if isinstance(each, str)), *nested)
