"""What a method assigns to its arguments. It often works on a copy, and then the write is carried to the caller's."""

import functools
import itertools
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from torchrules._errors import RuleError
from torchrules._rule.reading.bytecode import is_same, paths_from
from torchrules._rule.reading.definition import Method
from torchrules._rule.reading.places import (
    ABSENT,
    Change,
    Elements,
    Entries,
    Items,
    Place,
    changed_keys,
    changes,
    is_lazy,
    places_of,
    starts_with,
)
from torchrules._rule.reading.reach import Reach
from torchrules._rule.reading.search import ATOMS
from torchrules._rule.reading.slots import Slot
from torchrules._rule.record import Record
from torchrules._structures.kinds import is_array, may_share_memory
from torchrules._structures.layout import Branch, Layout, step_text, walk
from torchrules._structures.tree import named_parts, parts_by_path

_MOST_OWNERS = 50_000
_OVERTAKEN = "another call or other code has changed that since the copy was made"
#: Makes the error for a write to a path that cannot be carried over, given the path and the reason.
Refusal = Callable[[str, str], RuleError]
#: Whether the method read its tensor, and the caller's place has since been given another.
IsStale = Callable[[Tensor, Any], bool]


class _Writes:
    """What derivatives have last written to the caller's arguments. It keeps nothing alive."""

    def __init__(self) -> None:
        #: By the id of each object, the marks of its entries. A list is one entry, under the key `None`.
        self.owners: dict[int, dict[tuple[int, int], object]] = {}

    def note(self, place: Place, key: Any, value: Any) -> None:
        entries = self.owners[id(place.owner)] = self.owners.pop(id(place.owner), {})
        entries[place.index, hash(key)] = _mark(place, value)
        if len(self.owners) > _MOST_OWNERS:
            self.owners.pop(next(iter(self.owners)), None)

    def includes(self, place: Place, key: Any, value: Any) -> bool:
        return self.owners.get(id(place.owner), {}).get((place.index, hash(key))) == _mark(place, value)


def has_derivatives_writes(call: Record) -> bool:
    """Whether some derivative has assigned to a part of the caller's arguments."""
    if not derivatives_writes.owners:
        return False
    layouts = [slot.rest for slot in call.structures()]
    parts = (parts_by_path(each.root, call.originals.get(each.name, lambda: None)()) for each in layouts)
    return any(id(part) in derivatives_writes.owners for each in parts for part in each.values())


def _mark(place: Place, value: Any) -> object:
    return hash(tuple(map(id, value))) if isinstance(place, Items) else (type(value), id(value))


derivatives_writes = _Writes()


class StructureArguments:
    """The structures that one run of a method is given, and the writes that it makes to them."""

    def __init__(self, originals: Mapping[str, Callable[[], Any]], leaves: Sequence[Tensor] = ()) -> None:
        """Where the tensors are still the caller's own `leaves`, the method gets the originals."""
        self._originals, self._leaves = originals, leaves
        self._copies: list[tuple[Layout, dict[str, Any]]] = []
        #: Each structure's slot, with the value that was lent for it.
        self.lent: list[tuple[Slot, Any]] = []

    def lend(self, slot: Slot, tensors: Sequence[Any]) -> Any:
        """The value that the method gets for a slot: the caller's own object if possible, or else a copy."""
        if slot.kind == "tuple":
            return tuple([self.lend(part, tensors) for part in slot.rest])
        if slot.kind == "tensor":
            return slot.build(tensors)
        if slot.kind == "constant":
            value = slot.rest
        elif self._leaves and all(tensors[at] is self._leaves[at] for at in slot.indices):
            value = self._originals[slot.rest.name]()
        else:
            built: dict[str, Any] = {}
            value = slot.build(tensors, built)
            self._copies.append((_layout_of(slot), built))
        self.lent.append((slot, value))
        return value

    def parts(self) -> dict[str, Any]:
        """The parts of the structures that were lent, by their paths."""
        copies = {layout.name: built for layout, built in self._copies}
        parts = {}
        for slot, value in self.lent:
            if slot.kind == "structure" and slot.rest.name not in copies:
                parts.update(named_parts(slot.rest, value))
        return parts | {name + path: part for name, built in copies.items() for path, part in built.items()}

    def copies(self) -> Iterator[tuple[str, Any, Any]]:
        """Each part that is a copy: its path, itself, and the caller's object, which is `ABSENT` if out of reach."""
        for layout, built in self._copies:
            root = self._originals.get(layout.name, lambda: ABSENT)()
            originals = {} if root is None or root is ABSENT else parts_by_path(layout.root, root)
            for path, part in built.items():
                if originals.get(path) is not part:
                    yield layout.name + path, part, originals.get(path, ABSENT)

    def start(self, homes: frozenset[str], also: Sequence[Any] = ()) -> Reach:
        """Note what the structures hold, and `also`, before the method runs."""
        constants = [value for slot, value in self.lent if slot.kind == "constant"]
        data = [value for slot, value in self.lent if slot.kind != "constant"]
        self.reach = Reach(constants, homes, [*data, *also])
        self._arrays = self._arrays_as_recorded() if self.reach.arrays else []
        return self.reach

    def _arrays_as_recorded(self) -> list[tuple[Place, Any]]:
        """The arrays in the structures, each with the values that its layout holds already."""
        parts = self.parts()
        layouts = [_layout_of(slot) for slot, _ in self.lent if slot.kind != "constant"]
        return [
            (
                Elements(array, array),
                array.copy() if node.keys else type(array)(node.context[1], node.context[0], node.context[2]),
            )
            for layout in layouts
            for node in walk(layout.root)
            if isinstance(node, Branch)
            and node.kind == "array"
            and (array := parts.get(layout.name + node.path)) is not None
        ]

    def settle(
        self, refusal: Refusal, is_stale: IsStale, lacks_history: Callable[[Tensor], bool]
    ) -> list[Change]:
        """Carry the method's writes over to the caller's objects. Returns them all."""
        found = self.reach.changes()
        if sum(_forget_cached(change, lacks_history) for change in found):
            found = self.reach.changes()
        found += changes(self._arrays)
        for change in found:
            if home := self._home_of(change.place):
                values = [] if isinstance(change.place, Elements) else change.place.new_values(*change[1:])
                if _refer_to(values, (part for _, part, _ in self.copies())):
                    raise refusal(home[0], "the new value refers to a copy that was made for this run")
                _carry(change, *home, refusal, is_stale)
        return found

    def catch_up(
        self, places: Iterable[Place], is_chosen: Callable[[Place, Any, bool], bool] = lambda *_: True
    ) -> None:
        """Give these places in the copies the originals' numbers and strings, and what derivatives have assigned."""
        for place in places:
            target = self._original_of(place)
            if isinstance(target, Items):
                if derivatives_writes.includes(target, None, now := target.read()) and is_chosen(
                    place, None, True
                ):
                    place.write(now)
            elif isinstance(target, Entries):
                own, current = place.read(), target.read()
                for key in changed_keys(own, current):
                    is_theirs = key in current and derivatives_writes.includes(target, key, current[key])
                    is_theirs = is_theirs and not _refer_to(
                        [current[key]], (each for _, _, each in self.copies())
                    )
                    if (is_theirs or _is_scalar(current.get(key))) and is_chosen(place, key, is_theirs):
                        own[key] = current[key]
                place.write(own)

    def catch_up_counts(self, call: Record, method: Method) -> None:
        """Bring up to date what it only counts in, and what other derivatives wrote that `forward` did not read."""
        definition, parts = call.definition, self.parts()
        paths = {id(part): path for path, part in parts.items()}
        reach = functools.cache(lambda function: Reach([function], definition.homes, parts.values()))
        touched = _touched_by_forward(call, parts)

        def is_chosen(place: Place, key: Any, is_from_a_derivative: bool) -> bool:
            path = paths[id(place.owner)]
            if is_from_a_derivative and not any(_is_under(path, each) for each in touched):
                return True
            if not isinstance(place, Entries):
                return False
            if is_from_a_derivative and not (
                key in place.holder and reach(definition.forward.function).may_load(key)
            ):
                return True
            return (path, place.index) in counts and reach(method.function).only_writes(place, key)

        counts = {each.where for each in call.outcome.effects.advanced if isinstance(each.where, tuple)}
        changed = {path for path, _ in counts}
        for layout, _ in self._copies:
            homes = parts_by_path(layout.root, self._originals.get(layout.name, lambda: None)())
            changed.update(
                layout.name + path for path, home in homes.items() if id(home) in derivatives_writes.owners
            )
        self.catch_up(
            [place for path in changed & parts.keys() for place in places_of(parts[path])], is_chosen
        )

    def note_derivatives_writes(self, writes: Sequence[Change]) -> None:
        """Remember what a derivative has written to the caller's arguments, which later derivatives must see."""
        for place, before, after in writes:
            target = self._original_of(place) or place
            if isinstance(place, Items):
                derivatives_writes.note(target, None, target.read())
            for key in changed_keys(before, after) if isinstance(place, Entries) else ():
                derivatives_writes.note(target, key, after.get(key, ABSENT))

    def _original_of(self, place: Place) -> Place | None:
        """For a place in a copy, the same place in the caller's object."""
        home = self._home_of(place)
        return places_of(home[1])[place.index] if home and type(home[1]) is type(place.owner) else None

    def _home_of(self, place: Place) -> tuple[str, Any] | None:
        """For a place in a copy, its path and the caller's object there, which is `ABSENT` if out of reach."""
        for layout, built in self._copies:
            for path, part in built.items():
                if part is place.owner:
                    root = self._originals.get(layout.name, lambda: ABSENT)()
                    if root is None:  # Nobody holds the original any more.
                        return None
                    original = parts_by_path(layout.root, root).get(path, ABSENT)
                    return None if original is part else (layout.name + path, original)
        return None


def _refer_to(values: Sequence[Any], parts: Iterable[Any]) -> bool:
    """Whether the values lead to one of these parts, as a matrix's cached transpose does to its array."""
    if ATOMS.union((Tensor,)).issuperset(map(type, values)):
        return False
    reach = Reach((), frozenset(), values)
    owners, arrays = {id(each.owner) for each, _ in reach.contents}, [each.holder for each in reach.arrays]
    return any(
        id(part) in owners or (is_array(part) and any(may_share_memory(part, each) for each in arrays))
        for part in parts
    )


def _touched_by_forward(call: Record, parts: Mapping[str, Any]) -> list[str]:
    """The paths of the parts that `forward` takes from its arguments, and so may read anything under."""
    touched = []
    for name in call.definition.arguments:
        for steps in paths_from(call.definition.forward.function, name):
            paths = itertools.accumulate(map(step_text, steps), initial=name)
            touched.append([name, *itertools.takewhile(parts.__contains__, paths)][-1])
    return touched


def _is_under(path: str, other: str) -> bool:
    return path == other or path.startswith((other + ".", other + "["))


def _layout_of(slot: Slot) -> Layout:
    layout: Layout = slot.rest.layout if slot.kind == "edited" else slot.rest
    return layout


def _forget_cached(change: Change, lacks_history: Callable[[Tensor], bool]) -> int:
    """Empty each `cached_property` that was filled without history, so that the next reader computes it with one."""
    place, before, after = change
    added = after.keys() - before.keys() if isinstance(place, Entries) else ()
    names = [
        name
        for name in added
        if is_lazy(place, name) and any(map(lacks_history, Reach((), frozenset(), [after[name]]).tensors))
    ]
    for name in names:
        del place.holder[name]
    return len(names)


def _carry(change: Change, path: str, original: Any, refusal: Refusal, is_stale: IsStale) -> None:
    place, before, after = change
    if type(original) is not type(place.owner):
        steps = map(place.step, changed_keys(before, after)) if isinstance(place, Entries) else iter(())
        raise refusal(path + next(steps, ""), "it has only a copy of that here")
    target = places_of(original)[place.index]
    current = target.read()
    if isinstance(place, Items) and len(before) == len(current) and not starts_with(after, before):
        if any(_is_scalar(old) and not is_same(old, now) for old, now in zip(before, current)):
            raise refusal(path, _OVERTAKEN)
        own = dict(zip(map(id, before), current))
        target.write([own.get(id(item), item) for item in after])
        return
    if isinstance(place, Items) and not starts_with(after, before):
        raise refusal(path, _OVERTAKEN)
    if (
        isinstance(place, Elements)
        and before.shape == current.shape
        and ((before != after) & (before != current) & (before == before)).any()
    ):
        raise refusal(path, _OVERTAKEN)
    if isinstance(place, Entries):
        for key in changed_keys(before, after):
            old, now = before.get(key), current.get(key)
            # The new value may have been computed from the old one, as a count or a running maximum is.
            if is_stale(old, now) if isinstance(old, Tensor) else _is_scalar(old) and not is_same(old, now):
                raise refusal(path + place.step(key), _OVERTAKEN)
    if isinstance(place, Items):
        target.write([*current, *after[len(before) :]])
    else:
        target.patch(before, after)


def _is_scalar(value: object) -> bool:
    return isinstance(value, (numbers.Number, str))
