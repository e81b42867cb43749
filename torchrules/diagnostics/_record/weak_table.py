"""A weak table keyed by identity, since tensors compare by value."""

import weakref
from typing import Any, Generic, TypeVar

from torchrules._torch.frames import never_compile

V = TypeVar("V")


class _KeyedRef(weakref.ref[Any]):
    __slots__ = ("key",)
    key: int


class WeakTable(Generic[V]):
    """Maps objects to values for as long as the objects live."""

    def __init__(self) -> None:
        #: The values by the `id` of their owner. Code that runs in every step reads it directly, to save a call.
        self.by_id: dict[int, V] = {}
        self._owners: dict[int, _KeyedRef] = {}
        values, owners = self.by_id, self._owners

        def expire(owner: _KeyedRef) -> None:
            if owners.get(owner.key) is owner:
                del owners[owner.key]
                values.pop(owner.key, None)

        self._expire = never_compile(expire)

    def get(self, owner: object) -> V | None:
        return self.by_id.get(id(owner))

    def owner_at(self, identity: int) -> Any:
        """The object with this `id`, if it is in the table."""
        owner = self._owners.get(identity)
        return None if owner is None else owner()

    def set(self, owner: object, value: V) -> None:
        key = id(owner)
        if key not in self._owners:
            reference = _KeyedRef(owner, self._expire)
            reference.key, self._owners[key] = key, reference
        self.by_id[key] = value

    def pop(self, owner: object) -> V | None:
        value = self.by_id.pop(id(owner), None)
        self._owners.pop(id(owner), None)
        return value

    def items(self) -> list[tuple[Any, V]]:
        pairs = self.by_id.copy().items()
        return [(owner, value) for key, value in pairs if (owner := self.owner_at(key)) is not None]

    def clear(self) -> None:
        self.by_id.clear()
        self._owners.clear()
