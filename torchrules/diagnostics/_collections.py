"""Grouping and breadth-first search, for the recorder and the analysis alike."""

from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

_Item = TypeVar("_Item")
_Key = TypeVar("_Key", bound=Hashable)


def group_by(items: Iterable[_Item], key: Callable[[_Item], _Key]) -> dict[_Key, list[_Item]]:
    groups: dict[_Key, list[_Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def reached_from(starts: Iterable[_Key], following: Callable[[_Key], Iterable[_Key]]) -> list[_Key]:
    """The starts and all that `following` leads to from them, each once and the nearest first."""
    found = list(starts)
    seen = set(found)
    for item in found:
        for other in following(item):
            if other not in seen:
                seen.add(other)
                found.append(other)
    return found
