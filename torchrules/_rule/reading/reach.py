"""What some code can get hold of from outside its own frames, with what each place held, and how it may use that.

No result rests on the code doing any of it. The places are compared before and after a run, to see what it did.
"""

import abc
import contextlib
import types
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic

import torch
from torch import Tensor

from torchrules._rule.reading.places import (
    Change,
    Entries,
    Place,
    changed_keys,
    changes,
    elements_of,
)
from torchrules._rule.reading.search import COMPUTES_NAMES, Search
from torchrules._torch.anatomy import is_thin

#: Their methods read no attribute of the user's.
_INERT = (object, torch.nn.Module, types.SimpleNamespace, types.FunctionType, abc.ABC, Generic)
_TELLS_GRAD_MODE = ("is_grad_enabled", "requires_grad", "grad_fn", "is_leaf")


class Reach(Search):
    """What a search has found, and what can be asked of that."""

    #: A record of all this that a graph may hold, once one has been made; and the same if no array can outdate it.
    settings: Any = None
    lasting: Any = None
    #: The part of this that a rule's derivatives reach, once that has been asked.
    of_derivatives: "Reach | None" = None

    def changes(self) -> list[Change]:
        return [] if self.holds() else changes(self.contents)

    def all_generators(self) -> list[Place]:
        return [*self.generators, *self.torch_generators]

    def has_side_effects(self) -> bool:
        """Whether the code may act on something that cannot be put back, so that a second run would show."""
        return bool(self.unread_packages) or self.may_act

    def readable(self) -> list[tuple[Place, Any]]:
        """The contents, apart from the logs."""
        return [pair for pair in self.contents if id(pair[0].holder) not in self._logs]

    def covers(self, change: Change) -> bool:
        """Whether the code can see this change."""
        places = [*(place for place, _ in self.contents), *self.arrays]
        if (cell := change.place.cell) is not None:
            return any(place.cell is cell for place in places)
        is_named = isinstance(change.place, Entries)
        keys = changed_keys(change.before, change.after) if is_named else ()
        for place in places:
            if place.holder is change.place.holder or (place.owner is change.place.owner and is_named):
                seen = getattr(place, "keys", None)
                if seen is None or any(key in seen for key in keys):
                    return True
        return False

    def names(self, key: Any, place: Place) -> bool:
        """Whether the code may use this attribute or key in any way."""
        return key in self._names or self.may_load(key, place)

    def may_load(self, key: Any, place: Place | None = None) -> bool:
        """Whether the code may look up this attribute or key. One that is no string is always computed."""
        if (
            type(key) is not str
            or (place and place.cell is not None)
            or not self._names.isdisjoint(COMPUTES_NAMES)
        ):
            return True
        if place is not None and id(place.holder) in self._globals:
            is_imported = any(
                each.holder is place.holder and each is not self._globals[id(place.holder)]
                for each, _ in self._by_name
            )
            return key in (self._loaded if is_imported else self._loaded_globals)
        if place is None or key in self._loaded:
            return key in self._loaded
        if place.holder is place.owner:
            # A dict that is given as data holds a tensor's attributes, which are named.
            return id(place.holder) not in self._data and not self._has_literal_keys(place.holder)
        return getattr(place, "keys", ()) is None and self._has_unread_methods(place.owner)

    def may_assign(self, key: Any) -> bool:
        return key in self.assigned or "setattr" in self._names

    def may_write(self, change: Change, key: Any, path: str | None) -> bool:
        """Whether the code itself may have made the change. `path` leads to the owner, if that is in an argument."""
        if path is None:
            return self.covers(change)
        if isinstance(change.place, Entries) and change.place.holder is not change.place.owner:
            return self.may_assign(key)
        return "." not in path or self.may_load(path.rpartition(".")[2].partition("[")[0])

    def may_ask_for_grad_mode(self) -> bool:
        return bool(self.unread_packages and self.has_modules) or not self._loaded.isdisjoint(
            _TELLS_GRAD_MODE
        )

    def _has_unread_methods(self, owner: Any) -> bool:
        bases = (cls for cls in type(owner).__mro__ if cls not in _INERT)
        return not all(self._is_read(cls.__module__) for cls in bases)

    def _has_literal_keys(self, table: Any, inner: Collection[int] = ()) -> bool:
        """Whether the code gets at a table's items only by literal keys, and so never as in `f(**table)`."""
        cells = {id(cell): name for name, cell, _ in self._cells}
        ways = [
            (place, cells.get(id(place), key))
            for place, held in self.contents
            for key, value in (held.items() if isinstance(place, Entries) else enumerate(held))
            if value is table
        ]
        return bool(ways) and all(
            (name in self._names or id(place) in cells)
            and name not in self._unkeyed
            and (
                place.holder is not place.owner
                or id(place.holder) in self._globals
                or (id(table) not in inner and self._has_literal_keys(place.holder, {*inner, id(table)}))
            )
            for place, name in ways
        )

    def only_writes(self, place: Place, key: Any) -> bool:
        """Whether it is proved that the code does nothing with this attribute but assign to it, or count in it."""
        owner = place.owner
        is_attribute = isinstance(place, Entries) and place.holder is getattr(owner, "__dict__", None)
        return is_attribute and not self.may_load(key) and not self._has_unread_methods(owner)

    def among(self, used: Mapping[int, Collection[Any] | None]) -> tuple[list[Place], list[Tensor]]:
        """The places and tensors that the code can see among `used`, which maps an id to keys, or to `None` for all."""
        places: list[Place] = []
        for place, _ in self.contents:
            owners = (place.owner, place.holder, getattr(place.holder, "obj", None))
            for names in [used[id(each)] for each in owners if id(each) in used]:
                if names is None or not isinstance(place, Entries):
                    places += [place] * (names is None or bool(names))
                elif keys := [key for key in names if place.keys is None or key in place.keys]:
                    places.append(Entries(place.owner, place.holder, keys))
        return places, [tensor for tensor in self.tensors if id(tensor) in used]

    def values(self, tensors: Iterable[Tensor] = ()) -> list[tuple[Place, Any]]:
        """The arrays and these tensors, each with a copy of what it holds."""
        return [(place, place.read()) for place in (*self.arrays, *elements_of(tensors))]


def through_packages(roots: Sequence[Any], homes: frozenset[str], data: Sequence[Any] = ()) -> Reach:
    """The reach through the installed packages that it meets, but not through theirs, which lead to all the rest."""
    own = Reach(roots, homes, data)
    return Reach(roots, homes, data, own.unread_packages) if own.unread_packages else own


def may_advance(reaches: Sequence[Reach]) -> bool:
    """Whether the code may call `next` on an iterator that outlives the call, whose state cannot be read."""
    return any(each.has_iterator for each in reaches) and any(each.calls_next for each in reaches)


@contextlib.contextmanager
def undone(reaches: list[Reach], also: Sequence[Place] = ()) -> Iterator[list[Change]]:
    """Undo a block's changes to what is reached and to `also`. Lists them, but for draws and memos."""
    written: list[Change] = []
    held = [pair for reach in reaches for pair in (*reach.contents, *reach.values())]
    attributes = (Entries(t, vars(t)) for reach in reaches for t in reach.tensors if is_thin(type(t)))
    held += [(place, place.read()) for place in (*also, *attributes)]
    harmless = [(place, place.read()) for reach in reaches for place in (*reach.generators, *reach.memos)]
    try:
        yield written
    finally:
        written += changes(held)
        for place, before, _ in (*written, *changes(harmless)):
            place.write(before)
