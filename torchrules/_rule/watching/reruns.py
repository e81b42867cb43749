"""Have each write of a module take effect once, though a derivative runs it again with `torchrules.vjp` or its like.

Most of what that run writes goes to a copy. So a write that reaches the original as `forward`'s did is taken back,
and what a hook writes to the copy in the pullback is brought over. One that `forward` should have made is refused.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.nn import Module

from torchrules._rule.reading.places import Change, Entries, Place, is_lazy, keys_of, places_of
from torchrules._rule.reading.reach import Reach
from torchrules._rule.reading.settings import only
from torchrules._rule.record import Address
from torchrules._rule.watching.run import MethodRun
from torchrules._rule.watching.second_run import has_changed, name_of
from torchrules._torch import eager
from torchrules._torch.containers import MEMBER_TABLES


def addresses_of(places: Sequence[Place], parts: Callable[[], Mapping[str, Any]]) -> list[Address]:
    """How a derivative finds these places of `forward`'s. One in the `parts` of an argument is known by its path."""
    paths = {id(part): path for path, part in parts().items()} if places else {}
    return [(paths[id(each.owner)], each.index) if id(each.owner) in paths else each for each in places]


def place_at(address: Address, parts: Mapping[str, Any]) -> Place | None:
    if isinstance(address, Place):
        return address
    return places_of(parts[address[0]])[address[1]] if address[0] in parts else None


def written_by(run: MethodRun) -> list[tuple[Address, Any]]:
    """Where `forward` has written, each with its key if the place has keys."""
    own = (change for change in run.changes if not isinstance(change.place.owner, Tensor))
    pairs = [(change.place, key) for change in own for key in keys_of(change)]
    return list(zip(addresses_of([place for place, _ in pairs], run.parts), [key for _, key in pairs]))


def _written_places(run: MethodRun) -> list[tuple[Place, Any]]:
    """The same, as a derivative finds them."""
    parts = run.parts()
    places = ((place_at(address, parts), key) for address, key in run.call.outcome.effects.written)
    return [(place, key) for place, key in places if place is not None]


class Repeats:
    """The writes of `forward` that the transformed code of one derivative has made again."""

    def __init__(self, run: MethodRun) -> None:
        self._places = _written_places(run)
        self._changes: list[tuple[Any, Change]] = []

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        """Surround one transform."""
        befores = self._read()
        yield
        for (place, key), before, after in zip(self._places, befores, self._read()):
            if not place.same(before, after):
                self._changes.append((key, Change(place, before, after)))

    def _read(self) -> list[Any]:
        return [only(key, p.read()) if isinstance(p, Entries) else p.read() for p, key in self._places]

    def take_back(self) -> list[Change]:
        """Undo those that the derivative's own code has not written over. Returns them all."""
        for key, (place, before, after) in reversed(self._changes):
            if not has_changed(place, key, after):
                place.patch(after, before)
        return [change for _, change in self._changes]


def with_hooks_writes(run: MethodRun, pullback: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run a backward pass through transformed code, and bring over what its hooks write to the copies."""
    pairs = [pair for call in run.transformed for pair in call.copies()]
    originals = {id(copy): part for part, copy in pairs if copy is not part}
    reach = Reach((), frozenset(), [copy for _, copy in pairs])
    tensors = [each for call in run.transformed for each in call.private_tensors()]
    versions = eager.versions(tensors)
    result = pullback(*args, **kwargs)
    if eager.versions(tensors) != versions:
        raise run.call.definition.error(
            run.method,
            "runs a hook that changes a buffer in place, but the transform has only a copy of that buffer.",
            "Have the hook assign the new value, or keep it in a global.",
        )
    for place, before, after in reach.changes():
        if id(place.owner) in originals:
            places_of(originals[id(place.owner)])[place.index].patch(before, after)
    return result


def refuse_late_stores(run: MethodRun, writes: Sequence[Change]) -> None:
    """Raise if an argument's code has stored a tensor with a history where it stored none in `forward`.

    That is for code which asks about grad mode. The caller has looked for that tensor before it was there.
    """
    pairs = [pair for call in run.transformed for pair in call.copies() if pair[0] is not pair[1]]
    dropped = [
        Change(place, place.read(), twin.read())
        for part, copy in pairs
        for place, twin in zip(places_of(part), places_of(copy))
    ]
    copies = {id(copy) for _, copy in pairs}.union(map(id, run.given))
    copies.update(id(each) for call in run.transformed for each in call.lent_tensors())
    written = {(id(place.owner), place.index, key) for place, key in _written_places(run)}
    own, paths = run.call.definition.reach(), {id(part): path for path, part in run.parts().items()}
    for at, change in enumerate([*dropped, *writes]):
        place, before, after = change
        path = paths.get(id(place.owner))
        for key in keys_of(change):
            is_table = isinstance(place.owner, Module) and key in MEMBER_TABLES  # That is a place of its own.
            if is_table or (id(place.owner), place.index, key) in written or own.may_write(change, key, path):
                continue
            values = [each for each in place.values_at(key, before, after) if id(each) not in copies]
            for tensor in () if is_lazy(place, key) else Reach((), frozenset(), values).tensors:
                # One that is kept for its gradient is in time, and gets that.
                is_served = at >= len(dropped) and (tensor.retains_grad or eager.hook_tables(tensor))
                if not (tensor.is_leaf or is_served or id(tensor) in copies):
                    raise run.call.definition.error(
                        run.method,
                        f"runs code that stores a tensor in {name_of(path or '', place, key)} only with grad mode on. "
                        "That is off in forward, so a loss would miss it.",
                        "Return that tensor from forward, whatever the grad mode. If it is only logged, detach it.",
                    )
