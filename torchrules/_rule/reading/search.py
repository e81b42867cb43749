"""The search for everything that some code can get hold of from outside its own frames."""

import collections
import contextvars
import functools
import gc
import itertools
import logging
import os
import sys
import types
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils.weak import WeakIdKeyDictionary

from torchrules._rule.reading.bytecode import Facts, read_code
from torchrules._rule.reading.packages import (
    acts,
    has_workers,
    holds_arrays,
    is_extension,
    is_library,
    is_users,
    only_computes,
    package_of,
)
from torchrules._rule.reading.places import (
    Elements,
    Entries,
    Generator,
    Items,
    Memo,
    Place,
    has_entries,
    has_order,
    places_of,
)
from torchrules._structures import transforms
from torchrules._structures.classes import classify
from torchrules._structures.keys import identities_of, parts_of
from torchrules._structures.layout import ByReference
from torchrules._torch import op_schemas
from torchrules._torch.anatomy import empty_tables, is_thin
from torchrules._torch.containers import MEMBER_TABLES, is_compiled_module, is_dynamos
from torchrules._torch.eager import to_dlpack
from torchrules._torch.sharding import handle_types, is_distributed_binding
from torchrules._words import word_set

#: What Python and torch call on an object without the caller's code naming it.
_IMPLIED = word_set("""
    forward backward setup_context jvp vjp partials vmap __wrapped__ __call__ __new__ __init__
    __getattr__ __setattr__
    __getattribute__ __getitem__ __setitem__ __enter__ __exit__ __iter__ __next__ __len__ __bool__ __contains__
    __int__ __float__ __index__ __neg__ __get__ __missing__ __post_init__ __torch_function__
""") | {f"__{side}{op}__" for side in ("", "r", "i") for op in word_set("add sub mul truediv pow matmul")}
#: With these, code can reach attributes that it does not name.
COMPUTES_NAMES = word_set("getattr setattr vars globals __dict__ attrgetter asdict astuple")
_ADVANCES = word_set("next __next__ send islice")
_COLLECTIONS: dict[type, type[Place]] = {dict: Entries, list: Items, set: Items}
_CONSTRUCTORS = ("__init__", "__post_init__")
_DEVICE_ARRAY = ("__cuda_array_interface__", "__dlpack__")
_COPIED = ("module", "object", "registered")
_LISTS = frozenset({list, collections.deque})
_TABLES = frozenset({dict, collections.defaultdict})
_VIEWS = {types.MappingProxyType} | {
    type(view)
    for table in (dict[Any, Any](), collections.OrderedDict())
    for view in (table.keys(), table.values(), table.items())
}
_NAMES = frozenset({str})
_WEAK_TABLES = (weakref.WeakKeyDictionary, weakref.WeakSet, WeakIdKeyDictionary)
_DIFFERENTIATES = {
    id(sys.modules["torchrules"]),  # Its transforms are not in it until their first use.
    *map(id, (torch.enable_grad, torch.set_grad_enabled, forward_ad.dual_level, forward_ad.make_dual)),
    *(
        id(getattr(home, name))
        for home in (torch.func, torch.autograd.functional, transforms)
        for name in word_set("grad grad_and_value vjp jvp jacrev jacfwd jacobian linearize")
        if hasattr(home, name)
    ),
}
#: `os.environ` itself decodes a new string at each look.
_ENVIRONMENT = vars(os.environ)["_data"]
ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device})


class Search(Facts):
    """Follows the names in the code that `roots` lead to, and every attribute of `data`.

    It reads the code of installed packages only if they are among `homes` or `packages`.
    """

    def __init__(
        self,
        roots: Iterable[Any],
        homes: frozenset[str],
        data: Iterable[Any] = (),
        packages: Collection[str] = (),
    ) -> None:
        super().__init__()
        #: Namespaces and collections, each with what it holds.
        self.contents: list[tuple[Place, Any]] = []
        #: These are dear to copy, so they are read only when it matters.
        self.arrays: list[Place] = []
        self.generators: list[Place] = []
        #: Ops show the draws from these, so their states are never compared.
        self.torch_generators: list[Place] = []
        self.memos: list[Memo] = []
        self.tensors: list[Tensor] = []
        #: Those of CuPy and its like.
        self.device_arrays: list[Any] = []
        self.scripts: list[Any] = []
        #: Whether it reaches `torch.distributed`.
        self.is_distributed = False
        #: Whether it reaches compiled code, whose ops no watcher sees.
        self.is_blind = False
        #: Whether it reaches somebody's extension, which takes a tensor's memory with no op.
        self.has_extension = False
        #: The installed packages that it reaches and does not read, whose code might do that too.
        self.unread_packages: set[str] = set()
        #: Whether it reaches a way to differentiate code, and one to switch autocast.
        self.may_differentiate = self.may_switch_autocast = False
        #: Whether it reaches a way to make a generator, which no checkpoint could replay.
        self.may_make_generator = False
        #: Whether it may hand work to another thread or process, where no watcher is.
        self.has_workers = False
        self.has_modules = False
        #: Whether any of the code could tell one tensor from an alias of it.
        self.compares_identity = False
        #: The ids of the tensors that the code may know as keys or by `is`. Some may be other numbers.
        self.identities: set[int] = set()
        self.has_tensor_keys = False
        #: Likewise the other objects, by id with their classes; and the modules in lists, which `in` may look for.
        self.known: dict[int, type] = {}

        #: Whether running the code may do something that can be neither undone nor muted.
        self.may_act = False

        self._homes, self._read_homes = homes, homes.union(packages)
        self._names = set(_IMPLIED)
        #: The names that may be read, as torch reads `training`.
        self._loaded = {"training"}
        self._loaded_globals: set[str] = set()
        #: The names and keys that the code may assign to, other than in making a new object.
        self.assigned: set[str] = set()
        self._opened: set[str] = set()
        self._unkeyed: set[str] = set()
        #: The lists that the code only appends to, and the dicts of such lists. What they hold is not followed.
        self._logs: dict[int, Any] = {}
        self._cells: list[tuple[str, Place, bool]] = []
        self._seen: dict[int, Any] = {}
        self._pending: list[tuple[Any, bool]] = [*((r, False) for r in roots), *((d, True) for d in data)]
        # Only an argument's own weak references are followed, since a search that is kept must keep nothing alive.
        self._pending += [(each(), False) for each, _ in self._pending if type(each) is weakref.ref]
        self._data = {id(each) for each, is_data in self._pending if is_data}
        #: Namespaces, each with whether a computed name may lead to any of it. In a package that leads to all its code.
        self._by_name: list[tuple[Entries, bool]] = []
        self._functions: list[Place] = []
        #: Whether any of the code could give a function, a class or a module a new attribute.
        self._assigns = False
        self.has_iterator = False
        self._globals: dict[int, Entries] = {}
        self._explore()
        self._hold_what_is_named()
        self._conclude()

    def _explore(self) -> None:
        followed: dict[Place, tuple[int, ...]] = {}
        while self._pending:  # A helper may name an attribute of an object that was met before it.
            while self._pending:
                self._visit(*self._pending.pop())
            for place, is_open in self._by_name:
                if is_open and not self._names.isdisjoint(COMPUTES_NAMES):
                    place.keys = None
                known = len(self._names), len(self._opened), -1 if place.keys is None else len(place.keys)
                if followed.get(place) == known:
                    continue
                followed[place] = known
                self._follow(self._opened_among(self._without_interpreters(place)), False)
            for name, cell, whole in self._cells:
                self._follow(self._opened_among(dict(zip([name], cell.read().values()))), whole)

    def _without_interpreters(self, place: Entries) -> dict[Any, Any]:
        """What it holds, less the globals that Python and Dynamo add, which lead to all the code that is loaded."""
        held = place.read()
        if place.keys is not None or "__builtins__" not in held:
            return held
        return {name: each for name, each in held.items() if name in self._names or str(name)[:2] != "__"}

    def _hold_what_is_named(self) -> None:
        self._logs = {key: log for key, log in self._logs.items() if key not in self._seen}
        for log in self._logs.values():
            self._hold((Entries if isinstance(log, dict) else Items)(log, log))
        for place, is_open in self._by_name:
            if (
                is_open
                or not isinstance(place.owner, types.ModuleType)
                or not is_library(place.owner.__name__)
            ):
                self._hold(place)
        for attributes in self._functions:
            if self._assigns or attributes.holder:
                self._hold(attributes)
        self._seen.clear()

    def _conclude(self) -> None:
        self.is_blind |= self.has_extension or self.has_workers
        self.may_act |= "open" in self._loaded_globals or not self._names.isdisjoint(
            ("save", "queue_callback")
        )
        self.identities.update(map(id, self.tensors) if self.compares_identity else ())
        self.calls_next = not self._loaded.isdisjoint(_ADVANCES)
        #: Whether a run of this code takes more than its ops to watch.
        self.is_notable = (
            bool(self.generators or self.torch_generators) or self.is_distributed or self.is_blind
        )
        self.is_notable |= self.has_modules and self.may_differentiate
        self.is_notable |= (self.has_iterator and self.calls_next) or any(
            each.requires_grad and each.is_leaf for each in self.tensors
        )

    @staticmethod
    def is_same(a: Any, b: Any) -> bool:
        """Whether two values count as one. Only integers do by value: an equal float has still been assigned."""
        return type(a) is int and type(b) is int and a == b

    def _opened_among(self, named: dict[Any, Any]) -> list[Any]:
        """The values whose contents the code may read. The others are logs, which may be very long."""
        found = []
        for name, value in named.items():
            lists = list(value.values()) if type(value) in _TABLES and name not in self._opened else [value]
            is_log = name not in self._opened and _LISTS.issuperset(map(type, lists))
            if is_log and self._names.isdisjoint(COMPUTES_NAMES):
                self._logs.update({id(each): each for each in (value, *lists)})
            else:
                found.append(value)
        return found

    def _follow(self, values: Iterable[Any], whole: bool) -> None:
        values = list(values)
        kinds = set(map(type, values)) - ATOMS
        if kinds == {Tensor} and not any(vars(each) for each in values if type(each) is Tensor):
            self.tensors += [value for value in values if type(value) is Tensor]  # A log of them may be long.
        elif kinds:
            self._pending += [(v, whole) for v in values if type(v) in kinds and id(v) not in self._seen]

    def _visit(self, obj: Any, whole: bool) -> None:
        if id(obj) in self._seen:
            return
        self._seen[id(obj)] = obj
        cls = type(obj)
        self.may_differentiate |= id(obj) in _DIFFERENTIATES
        self.may_switch_autocast |= obj is torch.set_autocast_enabled
        self.may_make_generator |= obj is torch.Generator or obj is os.urandom
        if obj is sys.modules:  # All of it would lead to every package that is loaded.
            self._follow([each for name, each in list(obj.items()) if is_users(name, self._homes)], False)
        elif cls in _COLLECTIONS:
            self._take(_COLLECTIONS[cls](obj, obj), whole)
        elif issubclass(cls, Tensor):
            self.tensors.append(obj)
            if vars(obj) and is_thin(cls):
                self._by_name.append((Entries(obj, vars(obj), self._names), False))
        elif issubclass(cls, torch.nn.Module):
            self._visit_module(obj)
        elif issubclass(cls, (tuple, frozenset)):
            self._note_members(obj)
            self._follow(obj, whole)
        elif obj is os.environ or obj is os.getenv:
            if id(_ENVIRONMENT) not in self._seen:
                self._seen[id(_ENVIRONMENT)] = _ENVIRONMENT
                self._hold(Entries(os.environ, _ENVIRONMENT))
        elif cls is types.FunctionType:
            self._visit_function(obj, whole)
        elif issubclass(cls, types.ModuleType):
            if obj is not os:  # What is named in it tells.
                self._note_home(obj.__name__)
            self.has_workers |= has_workers(obj.__name__)
            self.is_distributed |= obj.__name__.startswith("torch.distributed")
            self._by_name.append((Entries(obj, vars(obj), self._names), is_users(obj.__name__, self._homes)))
        elif issubclass(cls, type):
            self._note_home(obj.__module__)
            self.has_workers |= any(has_workers(f"{each.__module__}.{each.__name__}") for each in obj.__mro__)
            self.is_distributed |= is_distributed_binding(obj)
            self.may_switch_autocast |= issubclass(obj, torch.autocast)
            if self._is_read(obj.__module__):
                self._by_name.append(
                    (Entries(obj, vars(obj), self._names), is_users(obj.__module__, self._homes))
                )
                self._follow([*obj.__bases__, cls], False)
        elif cls is types.BuiltinFunctionType:
            self.has_extension |= is_extension(obj) or obj is to_dlpack
            self._note_home(obj.__module__ or "builtins")
            self._follow([] if isinstance(obj.__self__, types.ModuleType) else [obj.__self__], whole)
        elif issubclass(cls, (types.MethodType, staticmethod, classmethod, property, functools.partial)):
            self._follow([part for part in gc.get_referents(obj) if type(part) is not str], whole)
        elif cls in _VIEWS:
            self._follow(gc.get_referents(obj), whole)
        elif issubclass(cls, ByReference):
            self._follow(obj.shared(), True)
        elif issubclass(cls, torch.Generator):
            self.torch_generators.append(Generator(obj, obj))
        elif issubclass(cls, handle_types()):
            self.is_distributed = True
        elif _is_device_array(cls):
            self.device_arrays.append(obj)
        elif cls is contextvars.ContextVar:
            self._take(places_of(obj)[0], whole)
        elif classify(cls) != "atom" and not (issubclass(cls, logging.Logger) or op_schemas.is_operator(obj)):
            self._visit_object(obj, whole)

    def _visit_function(self, function: types.FunctionType, whole: bool) -> None:
        namespace = function.__globals__
        home = namespace.get("__name__", "")
        if "_applies" in vars(function):  # Another rule's `apply`.
            self._follow([vars(function)["_applies"]], False)
            return
        self.is_distributed |= home.startswith("torch.distributed")
        self.is_blind |= is_dynamos(home)
        self._note_home(home)
        if self._is_read(home):
            code = read_code(self.attribute(function, "__code__"))
            names = code.names
            self._assigns |= code.has_effects or not names.isdisjoint(COMPUTES_NAMES)
            self.compares_identity |= code.compares_identity
            self.note_code(code)
            self._names |= names
            self._loaded |= code.loaded
            self._opened |= code.opened
            self._unkeyed |= code.unkeyed
            self.assigned.update(() if function.__name__ in _CONSTRUCTORS else code.assigned)
            self._note_keys([namespace[name] for name in code.compared if name in namespace])
            self._loaded_globals.update(name for is_global, name, _ in code.chains if is_global)
            if id(namespace) not in self._globals:
                self._globals[id(namespace)] = Entries(namespace, namespace, set())
                self._by_name.append((self._globals[id(namespace)], False))
            own = self._globals[id(namespace)]
            takes_any = own.keys is None or not code.variables.isdisjoint(("globals", "eval", "exec"))
            own.keys = None if takes_any else {*(own.keys or ()), *code.variables}
            self._follow([function.__defaults__, function.__kwdefaults__], whole)
            self._follow(_imported(code.imports, namespace.get("__package__")), False)
        elif not function.__closure__ or is_dynamos(home):
            self._follow([getattr(function, "__wrapped__", None)], whole)
            return
        *cells, attributes = places_of(function)
        for name, place in zip(function.__code__.co_freevars, cells):
            if self._is_read(home):
                self._hold(place)
                self._cells.append((name, place, whole))
            else:
                self._take(place, whole)
        self._follow(vars(function).values(), whole)
        self._functions.append(attributes)

    def _visit_module(self, module: torch.nn.Module) -> None:
        cls, self.has_modules = type(module), True
        if id(cls) not in self._seen:
            self._pending.append((cls, False))
        self.is_blind |= is_compiled_module(cls)
        if isinstance(module, torch.jit.ScriptModule):
            self.scripts.append(module)
            self.tensors += module.parameters()
            return
        namespace = vars(module)
        parts: list[Any] = []
        for place in places_of(module):
            if type(holder := place.holder) is not dict:
                self._take(place, True)
                continue
            self.contents.append((place, held := holder.copy()))
            self.facts.append(
                (functools.partial(has_entries, held), holder, True) if held else (len, holder, 0)
            )
            if holder is namespace:
                held = held.copy()
                for name in (*MEMBER_TABLES, *empty_tables(held)):
                    held.pop(name, None)
            parts += held.values()
        self._follow(parts, True)

    def _visit_object(self, obj: Any, whole: bool) -> None:
        cls = type(obj)
        self.may_act |= cls.__module__ == "itertools"
        whole |= issubclass(cls, _WEAK_TABLES) or holds_arrays(cls.__module__)
        whole |= issubclass(cls, Mapping) and not self._is_read(cls.__module__)
        if id(cls) not in self._seen:
            self._pending.append((cls, False))
        self.has_iterator |= cls.__module__ in ("builtins", "itertools") and issubclass(cls, Iterator)
        if issubclass(cls, torch.jit.ScriptFunction):
            self.scripts.append(obj)
            self.is_blind = True
        for place in places_of(obj, None if whole else self._names):
            if isinstance(place, Entries) and place.keys is not None:
                self._by_name.append((place, self._is_read(cls.__module__) or cls is types.SimpleNamespace))
                # As SciPy's distributions do, an object may draw from a generator that its caller does not name.
                self._follow([v for _, v in place.holder.items() if "random" in type(v).__module__], False)
            else:
                self._take(place, whole)

    def _take(self, place: Place, whole: bool) -> None:
        if isinstance(place, (Elements, Generator, Memo)):
            lists: dict[type, list[Any]] = {
                Elements: self.arrays,
                Generator: self.generators,
                Memo: self.memos,
            }
            lists[type(place)].append(place)
            if isinstance(place, Memo):
                self._follow([place.holder.__wrapped__, *place.holders()], False)
                self.facts.append((place.has_misses, place.read(), True))
                self._note_keys(place.keys())
            if isinstance(place, Elements) and place.holder.dtype.kind == "O":
                self._follow(place.holder.flat, whole)
            return
        held = self._hold(place)
        if not held:
            return
        self._follow(held.values() if isinstance(place, Entries) else held, whole)

    def _hold(self, place: Place) -> Any:
        held, holder = place.read(), place.holder
        self.contents.append((place, held))
        if held and place.holder is place.owner and isinstance(holder, (dict, set)):
            self._note_keys(held)
        if isinstance(place, Items):
            self._note_members(held)
            self.facts.append(
                (functools.partial(place.same, held), holder, True) if held else (len, holder, 0)
            )
            return held
        # A script's globals come and go, so there the absent names are watched in place of the count.
        assert isinstance(place, Entries)
        if place.owner is holder and place.keys is not None:
            self.facts += [
                (holder.get, key, held.get(key)) for key in (place.keys if self._assigns else held)
            ]
        else:
            is_exact = type(holder) in (dict, collections.OrderedDict) or not isinstance(holder, dict)
            look_up = holder.get if is_exact else functools.partial(dict.get, holder)
            self.facts.append((len, holder, len(holder)))
            self.facts += zip(itertools.repeat(look_up), held, held.values())
            if len(held) > 1 and place.is_ordered:
                self.facts.append((functools.partial(has_order, list(held)), holder, True))
        return held

    def _note_home(self, module: Any) -> None:
        """Note what the code of this module may do, if that code is not read."""
        self.may_make_generator |= "random" in str(module).split(".")
        if not (only_computes(module) or self._is_read(module)):
            self.may_act |= acts(module)
            self.unread_packages.update(() if is_library(module) else [package_of(module)])

    def _note_keys(self, keys: Collection[Any]) -> None:
        if not _NAMES.issuperset(map(type, keys)):
            self.identities |= identities_of(keys)
            self.has_tensor_keys |= bool(identities_of(keys, numbers=False))
            self.known.update(
                {id(each): type(each) for each in parts_of(keys) if classify(type(each)) in _COPIED}
            )

    def _note_members(self, items: Collection[Any]) -> None:
        if kinds := {cls for cls in set(map(type, items)) if issubclass(cls, torch.nn.Module)}:
            self.known.update({id(each): type(each) for each in items if type(each) in kinds})

    def _is_read(self, module: Any) -> bool:
        return is_users(module, self._read_homes)


def _imported(names: Collection[str], package: str | None) -> list[Any]:
    """The loaded modules that these imports may mean, or bind. Any may be relative to a parent of `package`."""
    parents = list(itertools.accumulate((package or "").split("."), "{}.{}".format)) if names else []
    meant = [each for name in names for each in (name, package_of(name))]
    meant += [f"{parent}.{name}".rstrip(".") for parent in parents for name in names]
    return [sys.modules[name] for name in meant if name in sys.modules]


def _is_device_array(cls: type) -> bool:
    return all(hasattr(cls, name) for name in _DEVICE_ARRAY) and not is_library(cls.__module__)
