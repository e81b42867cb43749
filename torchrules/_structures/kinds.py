"""How each kind of object is taken apart and put together again."""

import collections
import functools
import sys
import types
import weakref
from typing import Any

import torch

from torchrules._errors import RuleError
from torchrules._structures.classes import EXACT
from torchrules._structures.layout import Key
from torchrules._torch import containers, reflection
from torchrules._torch.anatomy import named, slots_of

Parts = dict[Key, Any]

_SCALARS = frozenset({type(None), bool, int, float, str})
_LONG = 32


class Kind:
    #: Whether `allocate` gives the object before its parts exist, so that they may refer back to it.
    allocates = False

    def split(self, obj: Any) -> tuple[Any, Parts] | None:
        """A constant context and the parts; or None if this object is a constant."""
        raise NotImplementedError

    def allocate(self, cls: Any) -> Any:
        return None

    def join(self, blank: Any, cls: Any, context: Any, parts: Parts) -> Any:
        raise NotImplementedError


def _items(values: Any) -> Parts:
    return {("item", index): value for index, value in enumerate(values)}


def _attributes(obj: object) -> Parts:
    return {("attribute", name): value for name, value in reflection.attributes(obj).items()}


def _with_attributes(obj: Any, parts: Parts) -> Any:
    values = named(parts, "attribute")
    if values:
        reflection.set_attributes(obj, values)
    return obj


def _field_names(cls: type) -> tuple[str, ...] | None:
    return getattr(cls, "_fields", None)


class _Tuple(Kind):
    def split(self, obj: Any) -> tuple[Any, Parts]:
        if type(obj) is tuple:
            return None, _items(obj)
        fields = reflection.untraced(_field_names, type(obj))
        if fields is None:
            return None, {**_items(obj), **_attributes(obj)}
        return "named", {**{("field", name): value for name, value in zip(fields, obj)}, **_attributes(obj)}

    def join(self, blank: Any, cls: Any, context: Any, parts: Parts) -> Any:
        values = [value for key, value in parts.items() if key[0] != "attribute"]
        if cls is tuple:
            return tuple(values)
        return _with_attributes(cls._make(values) if context else tuple.__new__(cls, values), parts)


class _List(Kind):
    def split(self, obj: Any) -> tuple[Any, Parts]:
        return None, _items(obj) if type(obj) is list else {**_items(list.__iter__(obj)), **_attributes(obj)}

    def join(self, blank: Any, cls: Any, context: Any, parts: Parts) -> Any:
        if cls is list:
            return list(parts.values())
        obj = list.__new__(cls)
        list.extend(obj, list(named(parts, "item").values()))
        return _with_attributes(obj, parts)


class _Dict(Kind):
    def split(self, obj: Any) -> tuple[Any, Parts]:
        cls = type(obj)
        factory = obj.default_factory if isinstance(obj, collections.defaultdict) else None
        if cls in EXACT:
            return factory, {("item", key): value for key, value in obj.items()}
        items = {("item", key): value for key, value in self._base(cls).items(obj)}
        return factory, {**items, **_attributes(obj)}

    def allocate(self, cls: Any) -> Any:
        """A table of hooks comes first, since a hook's owner may hold the handle that refers back to it."""
        return cls() if cls is collections.OrderedDict else None

    def join(self, blank: Any, cls: Any, context: Any, parts: Parts) -> Any:
        items = named(parts, "item")
        if blank is not None:
            blank.update(items)
            return blank
        if cls is collections.defaultdict:
            return cls(context, items)
        if cls in EXACT:
            return cls(items)
        obj = dict.__new__(cls)
        for key, value in items.items():
            self._base(cls).__setitem__(obj, key, value)
        if context is not None:
            obj.default_factory = context
        return _with_attributes(obj, parts)

    def _base(self, cls: type) -> Any:
        return collections.OrderedDict if issubclass(cls, collections.OrderedDict) else dict


class _Deque(Kind):
    def split(self, obj: Any) -> tuple[Any, Parts]:
        return obj.maxlen, _items(obj)

    def join(self, blank: Any, cls: Any, context: Any, parts: Parts) -> Any:
        return collections.deque(list(parts.values()), context)


class _Set(Kind):
    def split(self, obj: Any) -> tuple[Any, Parts]:
        return None, _items(obj)

    def join(self, blank: Any, cls: Any, context: Any, parts: Parts) -> Any:
        return cls(list(parts.values()))


class _Table(Kind):
    """A long list or dict of numbers and strings, such as a vocabulary or a log. It is copied whole, which is quick."""

    def split(self, obj: Any) -> tuple[Any, Parts]:
        return (tuple(obj), tuple(obj.values())) if type(obj) is dict else ((), tuple(obj)), {}

    def join(self, blank: Any, cls: Any, context: Any, parts: Parts) -> Any:
        return dict(zip(*context)) if cls is dict else list(context[1])


def is_table(obj: Any) -> bool:
    if type(obj) not in (list, dict) or torch.compiler.is_dynamo_compiling() or len(obj) < _LONG:
        return False
    return _SCALARS.issuperset(map(type, obj)) and (
        type(obj) is list or _SCALARS.issuperset(map(type, obj.values()))
    )


class _Array(Kind):
    def split(self, obj: Any) -> tuple[Any, Parts] | None:
        if (
            torch.compiler.is_dynamo_compiling()
            or (obj.dtype.hasobject and obj.dtype.kind != "O")
            or is_frozen(obj)
        ):
            return None
        if obj.dtype.hasobject:
            return (obj.dtype, obj.shape, None), _items(obj.flat)
        return (obj.dtype, obj.shape, obj.tobytes()), {}

    def join(self, blank: Any, cls: Any, context: Any, parts: Parts) -> Any:
        dtype, shape, data = context
        if data is None:
            return sys.modules["numpy"].fromiter(parts.values(), dtype, len(parts)).reshape(shape)
        return sys.modules["numpy"].ndarray(shape, dtype, bytearray(data))


def is_array(value: object) -> bool:
    """Whether it is a NumPy array in memory. One that maps a file may be too large to copy."""
    numpy = sys.modules.get("numpy")
    cls = type(value)
    return numpy is not None and issubclass(cls, numpy.ndarray) and not issubclass(cls, numpy.memmap)


def plain_array(array: Any) -> Any:
    """The array's elements, without the methods of a subclass."""
    return sys.modules["numpy"].asarray(array)


def may_share_memory(a: Any, b: Any) -> bool:
    return bool(sys.modules["numpy"].may_share_memory(a, b))


def is_frozen(array: Any) -> bool:
    """Whether nothing can write to the array's memory."""
    return bool(array.flags.owndata and not array.flags.writeable)


def bytes_of(array: Any) -> Any:
    """The bytes of an array, which are not copied if it is contiguous."""
    return array.tobytes() if array.dtype.hasobject else array.ravel().view("u1")


def has_bytes(array: Any, data: bytes) -> bool:
    return len(data) == array.nbytes and data.startswith(bytes_of(array))


class _Object(Kind):
    allocates = True

    def split(self, obj: Any) -> tuple[Any, Parts]:
        return None, _attributes(obj)

    def allocate(self, cls: Any) -> Any:
        return (
            reflection.new_namespace(cls) if issubclass(cls, types.SimpleNamespace) else object.__new__(cls)
        )

    def join(self, blank: Any, cls: Any, context: Any, parts: Parts) -> Any:
        reflection.set_attributes(blank, {name: value for (_, name), value in parts.items()})
        return blank


class _Finalized:
    """Python finalizes an object only once. So one that has come back from that can take any class, and stay inert."""

    def __init__(self, survivors: list[Any]) -> None:
        self.survivors = survivors

    def __del__(self) -> None:
        vars(self).pop("survivors").append(self)

    @classmethod
    def of_class(cls, other: type) -> Any:
        survivors: list[Any] = []
        cls(survivors)
        survivors[0].__class__ = other
        return survivors[0]


class _Module(_Object):
    def allocate(self, cls: Any) -> Any:
        if not hasattr(cls, "__del__"):
            return super().allocate(cls)
        # A copy's would release what the original still uses.
        if torch.compiler.is_dynamo_compiling() or slots_of(cls):
            raise RuleError(
                f"{cls.__name__} has a `__del__`, which a copy would run, if it has slots or is made in compiled code."
                "\nRelease what it holds with weakref.finalize instead."
            )
        return _Finalized.of_class(cls)

    def split(self, obj: Any) -> tuple[Any, Parts]:
        empty, attributes = reflection.split_module(obj)
        parts = {}
        for name, value in attributes.items():
            if name in containers.MEMBER_TABLES:
                for member, content in value.items():
                    parts[containers.MEMBER_TABLES[name], member] = content
            elif name != containers.COMPILED_CALL:
                parts["attribute", name] = value
        return empty, parts

    def join(self, blank: Any, cls: Any, context: Any, parts: Parts) -> Any:
        by_step: dict[str, dict[str, Any]] = {"attribute": {}, "parameter": {}, "buffer": {}, "module": {}}
        for (step, name), value in parts.items():
            by_step[step][name] = value
        tables = {table: by_step[step] for table, step in containers.MEMBER_TABLES.items()}
        reflection.set_attributes(blank, {**tables, **by_step["attribute"]})
        reflection.add_empty_tables(blank, context)
        return blank


class _Function(Kind):
    def split(self, obj: Any) -> tuple[Any, Parts] | None:
        template, parts = reflection.split_function(obj)
        return (template, parts) if parts else None

    def join(self, blank: Any, cls: Any, context: Any, parts: Parts) -> Any:
        return reflection.join_function(context, tuple(parts), tuple(parts.values()))


class _Method(Kind):
    def split(self, obj: Any) -> tuple[Any, Parts] | None:
        function, owner = reflection.split_method(obj)
        if owner is None or isinstance(owner, type):
            return None
        return function, {("attribute", "__self__"): owner}

    def join(self, blank: Any, cls: Any, context: Any, parts: Parts) -> Any:
        return reflection.bind(context, parts["attribute", "__self__"])


class _Builtin(Kind):
    """A tensor's method, such as `matrix.matmul`. Any other built-in function is a constant."""

    def split(self, obj: Any) -> tuple[Any, Parts] | None:
        name, owner = reflection.split_method(obj)
        return (name, {("attribute", "__self__"): owner}) if isinstance(owner, torch.Tensor) else None

    def join(self, blank: Any, cls: Any, context: Any, parts: Parts) -> Any:
        return getattr(parts["attribute", "__self__"], context)


class _Partial(Kind):
    def split(self, obj: Any) -> tuple[Any, Parts]:
        arguments = {("argument", index): value for index, value in enumerate(obj.args)}
        keywords = {("keyword", name): value for name, value in obj.keywords.items()}
        return None, {("field", "func"): obj.func, **arguments, **keywords}

    def join(self, blank: Any, cls: Any, context: Any, parts: Parts) -> Any:
        arguments = named(parts, "argument").values()
        return functools.partial(parts["field", "func"], *arguments, **named(parts, "keyword"))


class _Weak(Kind):
    def split(self, obj: Any) -> tuple[Any, Parts]:
        return type(obj) is weakref.ref, {("attribute", "referent"): referent(obj)}

    def join(self, blank: Any, cls: Any, context: Any, parts: Parts) -> Any:
        return (weakref.ref if context else weakref.proxy)(parts["attribute", "referent"])


def referent(weak: Any) -> Any:
    if issubclass(type(weak), weakref.ref):
        return weak()
    try:
        return getattr(weak.__repr__, "__self__", None)  # A proxy's methods are bound to the object itself.
    except ReferenceError:
        return None


class _Registered(Kind):
    def split(self, obj: Any) -> tuple[Any, Parts]:
        children, context = containers.split_registered(obj)
        names = containers.registered_names(obj) or [None] * len(children)
        step = "item" if isinstance(obj, dict) else "field"
        keys = [
            (step, name) if isinstance(name, str) else ("item", index) for index, name in enumerate(names)
        ]
        is_list = type(context) is list
        return (is_list, tuple(context) if is_list else context), dict(zip(keys, children))

    def join(self, blank: Any, cls: Any, context: Any, parts: Parts) -> Any:
        is_list, given = context
        return containers.join_registered(cls, list(parts.values()), list(given) if is_list else given)


KINDS: dict[str, Kind] = {
    "tuple": _Tuple(),
    "list": _List(),
    "dict": _Dict(),
    "deque": _Deque(),
    "set": _Set(),
    "table": _Table(),
    "array": _Array(),
    "object": _Object(),
    "module": _Module(),
    "function": _Function(),
    "method": _Method(),
    "builtin": _Builtin(),
    "partial": _Partial(),
    "weak": _Weak(),
    "registered": _Registered(),
}
#: These have no class of their own, and through them an object may refer back to itself.
REFERRING = ("function", "method", "builtin", "partial", "weak")
