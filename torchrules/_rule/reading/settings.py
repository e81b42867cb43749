"""The values outside a rule as one `forward` left them, to tell later which have changed.

A graph holds this record. So of what `forward` only read it holds no object, and knows a place by its position.
"""

import collections
import functools
import types
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrules._rule.reading.bytecode import is_same
from torchrules._rule.reading.places import ABSENT, Change, Entries, Place, changed_keys
from torchrules._rule.reading.proof import is_definition, is_immutable
from torchrules._rule.reading.search import ATOMS
from torchrules._structures.classes import classify, reaches_tensors
from torchrules._structures.kinds import is_array
from torchrules._torch import functorch
from torchrules._torch.probes import unobserved

Contents = Sequence[tuple[Place, Any]]


class _Gone:
    """Stands for a value that was not held. Code that is given this in its place can do nothing with it."""

    def __init__(self, value: object, *, weakly: bool = False) -> None:
        self.__kind: Any = _kind_of(value)
        self.__reference = weakref.ref(value) if weakly else None
        self.__parts = list(map(_or_gone, _fixed_parts(value)))

    def stands_for(self, value: object) -> bool:
        if self.__reference:
            return self.__reference() is value
        parts = _fixed_parts(value) if _kind_of(value) is self.__kind else None
        return (
            parts is not None and len(parts) == len(self.__parts) and all(map(_is_same, self.__parts, parts))
        )

    def revived(self, now: Any) -> Any:
        """The value, if it is alive or can be made again from its parts and those of `now`; or else this."""
        kind = self.__kind
        if type(now) is kind and isinstance(now, tuple | functools.partial):
            parts = _as_it_was(self.__parts, _fixed_parts(now))
            if isinstance(now, functools.partial):
                return functools.partial(parts[0], *parts[1:], **now.keywords)
            return kind(parts) if hasattr(now, "n_fields") else tuple.__new__(kind, parts)
        value = self.__reference() if self.__reference else None
        return self if value is None else value


def _fixed_parts(value: Any) -> Sequence[Any]:
    """What a value holds that is in no place, since it cannot change."""
    if isinstance(value, functools.partial):
        return value.func, *value.args
    if type(value) is types.FunctionType:
        return value.__defaults__ or ()
    if type(value) is types.MethodType:
        return (value.__func__,)
    if type(value) is types.BuiltinMethodType:
        return value.__name__, value.__self__
    if type(value) is slice:
        return value.start, value.stop, value.step
    return tuple(value) if isinstance(value, tuple | frozenset) else ()


def _kind_of(value: object) -> object:
    return value.__code__ if type(value) is types.FunctionType else type(value)


class _Held(NamedTuple):
    owner: int
    #: The class or the code of the place's owner, and the place's index in that.
    kind: tuple[object, int]
    values: Any


class Settings:
    """What some namespaces, collections and arrays held; and the entries that `forward` itself has `stored`."""

    def __init__(self, contents: Contents, arrays: Sequence[Place], stored: Sequence[Change] = ()) -> None:
        with unobserved():
            self._held = [_Held(id(place.owner), _kind(place), _held(values)) for place, values in contents]
        self._arrays = [(place, place.read()) for place in arrays]
        self._stored = [
            (place, key, after[key])
            for place, before, after in stored
            if isinstance(place, Entries)
            for key in changed_keys(before, after)
            if key in after and is_immutable(key) and _can_be_held(after[key])
        ]
        self.has_contents = not all(_only_defines(place, values) for place, values in contents)
        self.is_empty = not (arrays or self._stored or self.has_contents)

    def replaced(self) -> list[tuple[Any, Change]]:
        """Each entry that `forward` stored and that now holds another value, with its key."""
        return [
            (key, Change(place, {key: then}, {key: now}))
            for place, key, then in self._stored
            if (now := place.holder.get(key, ABSENT)) is not ABSENT and not is_same(then, now)
        ]

    def arrays_hold(self) -> bool:
        return all(place.holds(held) for place, held in self._arrays)

    def changed_arrays(self) -> list[Change]:
        return [Change(place, held, place.read()) for place, held in self._arrays if not place.holds(held)]

    def changes(self, contents: Contents) -> Iterator[tuple[Any, Change]]:
        """Each change between then and `contents`, with its key. An object may have been replaced by a like one."""
        for then, (place, now) in self._pairs(contents):
            if isinstance(place, Entries):
                for key in {**then, **now}:
                    if is_immutable(key) and not _is_same(then.get(key, ABSENT), now.get(key, ABSENT)):
                        yield (
                            key,
                            Change(
                                place,
                                {key: _revived(then[key], now.get(key))} if key in then else {},
                                only(key, now),
                            ),
                        )
            else:
                old = _as_it_was(then, now)
                if not place.same(old, now):
                    yield None, Change(place, old, now)

    def _pairs(self, contents: Contents) -> Iterator[tuple[Any, tuple[Place, Any]]]:
        """Each place with what it held. A new object may have the id of any old one, so positions come first."""
        olds, news = collections.defaultdict(list), collections.defaultdict(list)
        for held in self._held:
            olds[held.kind].append(held)
        for pair in contents:
            news[_kind(pair[0])].append(pair)
        for kind, pairs in news.items():
            if len(pairs) == len(olds[kind]):
                yield from zip([held.values for held in olds[kind]], pairs)
            else:
                by_id = {held.owner: held.values for held in olds[kind]}
                yield from ((by_id[id(pair[0].owner)], pair) for pair in pairs if id(pair[0].owner) in by_id)


def only(key: Any, entries: dict[Any, Any]) -> dict[Any, Any]:
    return {key: entries[key]} if key in entries else {}


def _kind(place: Place) -> tuple[object, int]:
    return _kind_of(place.owner), place.index


def _only_defines(place: Place, values: Any) -> bool:
    """Whether it is a namespace with nothing in it but code."""
    is_namespace = isinstance(place, Entries) and place.keys is not None
    return is_namespace and all(map(is_definition, values, values.values()))


def _held(values: Any) -> Any:
    if type(values) is not dict:
        return values if ATOMS.issuperset(map(type, values)) else list(map(_or_gone, values))
    if ATOMS.issuperset(map(type, values)) and ATOMS.issuperset(map(type, values.values())):
        return values
    return {key: _or_gone(value) for key, value in values.items() if is_immutable(key)}


def _or_gone(value: Any) -> Any:
    if is_immutable(value) or is_code(value) or _is_sealed(value):
        return value
    return _Gone(value, weakly=isinstance(value, Tensor) or _can_be_held(value))


def _revived(held: Any, now: Any = None) -> Any:
    return held.revived(now) if type(held) is _Gone else held


def _as_it_was(then: Sequence[Any], now: Sequence[Any]) -> list[Any]:
    """The items that were held, each of which is the present one where that stands for it."""
    return [new if _is_same(each, new) else _revived(each, new) for each, new in zip(then, now)] + list(
        map(_revived, then[len(now) :])
    )


def _can_be_held(value: Any) -> bool:
    """Whether it leads to no graph."""
    if isinstance(value, Tensor):
        with unobserved():
            has_history = functorch.requires_grad_anywhere(value) and not isinstance(
                value, torch.nn.Parameter
            )
        return not (has_history or functorch.is_batched_anywhere(value))
    return is_array(value) or is_immutable(value) or _is_sealed(value)


def _is_sealed(value: Any) -> bool:
    """Whether it holds no tensor, and has state in C, as a factorisation does, so that only its identity tells."""
    return classify(type(value)) in ("sealed", "builtin") and not reaches_tensors(value)


def is_code(value: Any) -> bool:
    """Whether it is a class, a module or a function that holds none of the program's data."""
    if type(value) is types.FunctionType:
        return not value.__closure__
    if type(value) is types.BuiltinFunctionType:
        return value.__self__ is None or isinstance(value.__self__, types.ModuleType)
    return isinstance(value, (type, types.ModuleType)) or (
        type(value) is tuple and all(map(is_immutable, value))
    )


def _is_same(old: Any, now: Any) -> bool:
    return old.stands_for(now) if type(old) is _Gone else is_same(old, now)
