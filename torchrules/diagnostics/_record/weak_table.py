"""A weak table keyed by identity, since tensors compare by value."""

import weakref
from typing import Any, Generic, TypeVar

from torchrules._torch.frames import never_compile

V = TypeVar("V")


class _Entry(weakref.ref[Any]):
    __slots__ = ("key", "value")
    key: int
    value: Any


class WeakTable(Generic[V]):
    def __init__(self) -> None:
        entries: dict[int, _Entry] = {}
        self._entries = entries

        def expire(entry: _Entry) -> None:
            if entries.get(entry.key) is entry:
                del entries[entry.key]

        self._expire = never_compile(expire)

    def get(self, owner: object) -> V | None:
        entry = self._entries.get(id(owner))
        return None if entry is None else entry.value

    def owner_at(self, identity: int) -> Any:
        entry = self._entries.get(identity)
        return None if entry is None else entry()

    def set(self, owner: object, value: V) -> None:
        entry = self._entries.get(id(owner))
        if entry is None:
            entry = self._entries[id(owner)] = _Entry(owner, self._expire)
            entry.key = id(owner)
        entry.value = value

    def pop(self, owner: object) -> V | None:
        entry = self._entries.pop(id(owner), None)
        return None if entry is None else entry.value

    def items(self) -> list[tuple[Any, V]]:
        return [
            (owner, entry.value) for entry in list(self._entries.values()) if (owner := entry()) is not None
        ]

    def clear(self) -> None:
        self._entries.clear()

    def __len__(self) -> int:
        return len(self._entries)
