"""Places whose contents code can change: namespaces, collections, arrays and generators."""

import collections
import contextlib
import contextvars
import functools
import gc
import inspect
import operator
import pickle
import random
import sys
import types
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrules._rule.reading.packages import is_users
from torchrules._structures.classes import classify
from torchrules._structures.kinds import has_bytes, is_array, plain_array
from torchrules._torch.anatomy import slots_of
from torchrules._torch.containers import MEMBER_TABLES
from torchrules._torch.probes import is_freed, unobserved

ABSENT = object()


class Place:
    """Part of `owner`, with a way to copy what it holds and to put that back."""

    #: Its position among the places of its owner.
    index = 0

    @property
    def cell(self) -> types.CellType | None:
        """The variable of an enclosing function that this is, which other functions may share."""
        obj = self.holder.obj if type(self.holder) is _Descriptors else None
        return obj if type(obj) is types.CellType else None

    def __init__(self, owner: Any, holder: Any) -> None:
        self.owner, self.holder = owner, holder

    def read(self) -> Any:
        raise NotImplementedError

    def write(self, contents: Any) -> None:
        raise NotImplementedError

    def same(self, a: Any, b: Any) -> bool:
        raise NotImplementedError

    def holds(self, contents: Any) -> bool:
        return self.same(contents, self.read())

    def merged(self, base: Any, changed: Any, current: Any) -> Any:
        """`current`, with the changes that made `changed` of `base`."""
        return changed

    def new_values(self, before: Any, after: Any) -> list[Any]:
        return [after]

    def values_at(self, key: Any, before: Any, after: Any) -> list[Any]:
        """The new values under one key, or all of them if the place has no keys."""
        return self.new_values(before, after)

    def patch(self, base: Any, changed: Any) -> None:
        if not self.same(base, changed):
            self.write(self.merged(base, changed, self.read()))


class Change(NamedTuple):
    place: Place
    before: Any
    after: Any


class Entries(Place):
    """Those items of a dict, attributes of a class or slots of an object whose keys are in `keys`, or all."""

    def __init__(self, owner: Any, holder: Any, keys: Collection[Any] | None = None) -> None:
        self.owner, self.holder, self.keys = owner, holder, keys

    def read(self) -> dict[Any, Any]:
        holder, keys = self.holder, self.keys
        if type(holder) is dict:
            if keys is None:
                return holder.copy()
            # It may be all of torch's namespace.
            return {key: holder[key] for key in sorted(holder.keys() & keys, key=str)}
        items = _items_of(holder)
        return dict(items) if keys is None else {key: value for key, value in list(items) if key in keys}

    def write(self, contents: dict[Any, Any]) -> None:
        for key in changed_keys(self.read(), contents):
            if isinstance(self.owner, type):
                setattr(self.owner, key, contents[key]) if key in contents else delattr(self.owner, key)
            elif key in contents:
                self.holder[key] = contents[key]
            else:
                del self.holder[key]
        for key in contents if self.is_ordered and not has_order(list(contents), self.holder) else ():
            self.holder[key] = self.holder.pop(key)

    @property
    def is_ordered(self) -> bool:
        """Whether it is a whole dict, whose order is part of its value, as in a cache of recent entries."""
        return self.holder is self.owner and self.keys is None and isinstance(self.holder, dict)

    def same(self, a: dict[Any, Any], b: dict[Any, Any]) -> bool:
        return not changed_keys(a, b) and (not self.is_ordered or has_order(list(a), b))

    def merged(
        self, base: dict[Any, Any], changed: dict[Any, Any], current: dict[Any, Any]
    ) -> dict[Any, Any]:
        merged = {**current, **{key: changed.get(key, ABSENT) for key in changed_keys(base, changed)}}
        if self.is_ordered and has_order(list(base), current):
            merged = {key: merged[key] for key in changed}
        return {key: value for key, value in merged.items() if value is not ABSENT}

    def new_values(self, before: dict[Any, Any], after: dict[Any, Any]) -> list[Any]:
        return [after[key] for key in changed_keys(before, after) if key in after]

    def values_at(self, key: Any, before: dict[Any, Any], after: dict[Any, Any]) -> list[Any]:
        return [after[key]] if key in after else []

    def step(self, key: Any) -> str:
        """The text that leads from the owner's path to this key."""
        return f"[{key!r}]" if self.holder is self.owner else f".{key}"


def keys_of(change: Change) -> list[Any]:
    """The keys that have changed, or one `None` if the place has no keys."""
    return changed_keys(change.before, change.after) if isinstance(change.place, Entries) else [None]


def is_lazy(place: Place, key: Any) -> bool:
    """Whether it is an attribute that its class fills when it is first read, as a `cached_property` does."""
    is_attribute = isinstance(place, Entries) and place.holder is not place.owner
    return is_attribute and inspect.ismethoddescriptor(inspect.getattr_static(type(place.owner), key, None))


def _items_of(holder: Any) -> Any:
    """The items of a mapping, without running the methods of a subclass of dict."""
    base: Any = collections.OrderedDict if isinstance(holder, collections.OrderedDict) else dict
    return base.items(holder) if isinstance(holder, dict) else holder.items()


def has_order(keys: list[Any], holder: Any) -> bool:
    return len(keys) == len(holder) and starts_with(keys, [key for key, _ in _items_of(holder)])


def has_entries(held: dict[Any, Any], holder: dict[Any, Any]) -> bool:
    """A quick test that a dict has these very keys and values, in this order."""
    return (
        len(held) == len(holder)
        and all(map(operator.is_, held.values(), holder.values()))
        and all(map(operator.is_, held, holder))
    )


def changed_keys(a: dict[Any, Any], b: dict[Any, Any]) -> list[Any]:
    return [key for key in {**a, **b} if a.get(key, ABSENT) is not b.get(key, ABSENT)]


class _Descriptors(collections.UserDict[str, Any]):
    """An object's slots, or a cell's contents, as a mapping."""

    def __init__(self, obj: Any, descriptors: dict[str, Any]) -> None:
        self.obj, self.descriptors = obj, descriptors

    @property
    def data(self) -> dict[str, Any]:  # type: ignore[override]
        found = {}
        for name, descriptor in self.descriptors.items():
            with contextlib.suppress(AttributeError, ValueError):  # It is empty.
                found[name] = descriptor.__get__(self.obj)
        return found

    def items(self) -> Any:
        return self.data.items()

    def __setitem__(self, name: str, value: Any) -> None:
        self.descriptors[name].__set__(self.obj, value)

    def __delitem__(self, name: str) -> None:
        self.descriptors[name].__delete__(self.obj)


class _Variable:
    """A context variable's value, as a descriptor."""

    def __get__(self, variable: Any) -> Any:
        try:
            return variable.get()
        except LookupError:
            return None

    def __set__(self, variable: Any, value: Any) -> None:
        variable.set(value)


class Items(Place):
    """A list, deque or set."""

    def read(self) -> list[Any]:
        return list(self.holder)

    def write(self, contents: list[Any]) -> None:
        self.holder.clear()
        (self.holder.update if isinstance(self.holder, set) else self.holder.extend)(contents)

    def same(self, a: list[Any], b: Any) -> bool:
        return len(a) == len(b) and starts_with(a, b)

    def merged(self, base: list[Any], changed: list[Any], current: list[Any]) -> list[Any]:
        if self.same(base, current):
            return changed
        if len(base) == len(changed) == len(current):
            return [now if old is new else new for old, new, now in zip(base, changed, current)]
        return _without(current, _without(base, changed)) + _without(changed, base)

    def new_values(self, before: list[Any], after: list[Any]) -> list[Any]:
        is_extension = starts_with(after, before) or starts_with(before, after)
        return after[len(before) :] if is_extension else _without(after, before)


def starts_with(items: list[Any], start: Any) -> bool:
    return len(items) >= len(start) and all(map(operator.is_, items, start))


def _without(items: list[Any], others: list[Any]) -> list[Any]:
    """`items` less `others`, by identity, and once for each of them."""
    counts, kept = collections.Counter(map(id, others)), []
    for item in items:
        counts[id(item)] -= 1
        if counts[id(item)] < 0:
            kept.append(item)
    return kept


class Elements(Place):
    """The values in a tensor or a NumPy array."""

    def read(self) -> Any:
        holder = self.holder
        if isinstance(holder, Tensor):
            return _or_blank(holder).clone()
        holder = plain_array(holder)
        return (
            holder.copy()
            if holder.dtype.hasobject
            else type(holder)(holder.shape, holder.dtype, holder.tobytes())
        )

    def holds(self, contents: Any) -> bool:
        return self.same(contents, _or_blank(self.holder) if isinstance(self.holder, Tensor) else self.holder)

    def write(self, contents: Any) -> None:
        if not isinstance(self.holder, Tensor):
            plain_array(self.holder)[...] = contents
        elif contents.is_meta or _or_blank(self.holder).is_meta:
            return
        elif contents.shape == self.holder.shape:
            self.holder.data.copy_(contents)  # No change that autograd should object to.
        else:
            self.holder.data = contents.clone()

    def same(self, a: Any, b: Any) -> bool:
        if isinstance(a, Tensor):
            return same_values(a, b)
        return a.shape == b.shape and has_bytes(
            plain_array(b), a.base if type(a.base) is bytes else a.tobytes()
        )

    def merged(self, base: Any, changed: Any, current: Any) -> Any:
        if not base.shape == changed.shape == current.shape or getattr(current, "is_meta", False):
            return changed
        where = torch.where if isinstance(base, Tensor) else sys.modules["numpy"].where
        return where(base == changed, current, changed)


def elements_of(tensors: Iterable[Tensor]) -> list[Place]:
    """The places of the values of those tensors that have any to copy."""
    return [
        Elements(t, t) for t in tensors if t.layout is torch.strided and not torch.nn.parameter.is_lazy(t)
    ]


def _or_blank(tensor: Tensor) -> Tensor:
    """The tensor detached; or just its shape, if its memory has been freed and reading it would crash."""
    with unobserved():
        has_values = not is_freed(tensor)
    return tensor.detach() if has_values else torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def same_values(a: Tensor, b: Tensor) -> bool:
    if a.shape != b.shape or a.dtype != b.dtype or a.layout is not torch.strided or a.is_meta or b.is_meta:
        return a.shape == b.shape and a.dtype == b.dtype
    return torch.equal(a, b) or bool(((a == b) | (a.isnan() & b.isnan())).all())


class Generator(Place):
    """The state of a random generator."""

    def read(self) -> Any:
        holder = self.holder
        if isinstance(holder, random.Random):
            return holder.getstate()
        return holder.get_state() if hasattr(holder, "get_state") else holder.bit_generator.state

    def write(self, contents: Any) -> None:
        if not hasattr(self.holder, "setstate") and not hasattr(self.holder, "set_state"):
            self.holder.bit_generator.state = contents
        else:
            (getattr(self.holder, "setstate", None) or self.holder.set_state)(contents)

    def same(self, a: Any, b: Any) -> bool:
        return pickle.dumps(a) == pickle.dumps(b)


class Memo(Place):
    """A function under `functools.lru_cache`. It cannot be put back, only emptied."""

    def read(self) -> int:
        return self.holder.cache_info().misses  # type: ignore[no-any-return]

    def keys(self) -> list[Any]:
        return [key for part in gc.get_referents(self.holder) if type(part) is dict for key in part]

    def has_misses(self, count: int) -> bool:
        return self.read() == count

    def results(self) -> list[Any]:
        """What it holds. With a bound, its keys are among them."""
        parts = [each for each in gc.get_referents(self.holder) if each is not vars(self.holder)]
        if self.holder.cache_info().maxsize is None:
            return [each for part in parts if type(part) is dict for each in part.values()]
        return [each for each in parts if type(each) is not dict or not _is_index(each)]

    def tensors(self) -> list[Tensor]:
        """The results that are tensors, and those in the results that are dicts, tuples or lists."""
        parts = self.results()
        parts += [each for part in parts if type(part) is dict for each in part.values()]
        parts += [each for part in parts if type(part) in (tuple, list) for each in part]
        return [each for each in parts if isinstance(each, Tensor)]

    def holders(self) -> list[Any]:
        """The results that may hold settings, as a getter's does."""
        return [each for each in self.results() if classify(type(each)) in ("object", "dict")]

    def write(self, contents: int) -> None:
        self.holder.cache_clear()

    def same(self, a: int, b: int) -> bool:
        return a == b


def _is_index(table: dict[Any, Any]) -> bool:
    """Whether it is the table by which a bounded cache finds its results."""
    return all(type(each).__module__ == "functools" for each in table.values())


_MEMO = type(functools.lru_cache(len))
_CONTENTS = vars(types.CellType)["cell_contents"]


def places_of(obj: Any, keys: Collection[Any] | None = None) -> list[Place]:
    """The places that are part of the object itself. Of its attributes, only those in `keys` count."""
    places = _places_of(obj, keys)
    for index, place in enumerate(places):
        place.index = index
    return places


def _places_of(obj: Any, keys: Collection[Any] | None) -> list[Place]:
    cls: Any = type(obj)
    if cls is types.FunctionType:
        named = zip(obj.__code__.co_freevars, obj.__closure__ or ())
        cells = [Entries(obj, _Descriptors(cell, {name: _CONTENTS})) for name, cell in named]
        return [*cells, Entries(obj, vars(obj), keys)]
    if issubclass(cls, type):
        return [Entries(obj, vars(obj), keys)]
    if cls is contextvars.ContextVar:
        return [Entries(obj, _Descriptors(obj, {"get": _Variable()}))]
    if cls is _MEMO:
        return [Memo(obj, obj)]
    if is_array(obj):  # A subclass may have attributes, such as a mask.
        return [Elements(obj, obj), *([Entries(obj, vars(obj))] if hasattr(obj, "__dict__") else [])]
    if str(cls.__module__).startswith("numpy"):
        kind = Generator if cls.__name__ in ("RandomState", "Generator") else None
        if kind or hasattr(obj, "__name__"):  # Its functions hold nothing of the user's.
            return [kind(obj, obj)] if kind else []
    if issubclass(cls, random.Random):
        return [] if issubclass(cls, random.SystemRandom) else [Generator(obj, obj)]
    places: list[Place] = []
    if issubclass(cls, dict):
        places.append(Entries(obj, obj))
    elif issubclass(cls, (list, collections.deque, set)):
        places.append(Items(obj, obj))
    is_bare = cls.__module__ == "builtins" or (cls.__module__ == "collections" and places)
    if not is_bare or cls is types.ModuleType:
        with contextlib.suppress(AttributeError, ReferenceError):  # Without running a `__getattr__`.
            namespace = cls.__getattribute__(obj, "__dict__")
            places.append(Entries(obj, namespace, keys))
            if issubclass(cls, torch.nn.Module):
                places += [Entries(obj, namespace.get(table, {})) for table in MEMBER_TABLES]
        if slots := slots_of(cls):
            places.append(Entries(obj, _Descriptors(obj, slots), keys))
    return places


def places_within(value: Any, homes: frozenset[str], shared: Collection[int] = ()) -> list[Place]:
    """The places in a value's arrays, tensors, containers and objects of the user's, apart from the `shared` ones."""
    found: list[Place] = []
    pending, seen = [value], set()
    while pending:
        item = pending.pop()
        if id(item) in seen or id(item) in shared:
            continue
        seen.add(id(item))
        is_object = classify(type(item)) == "object" and (
            type(item) is types.SimpleNamespace or is_users(type(item).__module__, homes)
        )
        if isinstance(item, Tensor):
            found += elements_of([item])
        elif is_object or is_array(item) or isinstance(item, (tuple, list, dict, set, collections.deque)):
            found += (own := places_of(item))
            pending += item if isinstance(item, tuple) else ()
            for place in (each for each in own if not isinstance(each, Elements)):
                pending += place.read().values() if isinstance(place, Entries) else place.read()
    return found


def changes(contents: Iterable[tuple[Place, Any]]) -> list[Change]:
    """The places that no longer hold what they are listed with."""
    return [Change(place, before, place.read()) for place, before in contents if not place.holds(before)]


def put_back(made: list[Change]) -> None:
    """Undo these changes, and empty the list."""
    while made:
        place, before, _ = made.pop()
        place.write(before)
