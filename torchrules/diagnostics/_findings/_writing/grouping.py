"""One finding covers everything that has the same cause."""

from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

from torchrules.diagnostics._findings._analysis.blame import Blame
from torchrules.diagnostics._findings._source.locations import line_of

_Item = TypeVar("_Item")
_Key = TypeVar("_Key", bound=Hashable)


def group_by(items: Iterable[_Item], key: Callable[[_Item], _Key]) -> dict[_Key, list[_Item]]:
    groups: dict[_Key, list[_Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def group_by_blame(
    items: Iterable[_Item], blame: Callable[[_Item], Blame | None]
) -> list[tuple[Blame, list[_Item]]]:
    """Those that are blamed on the same line for the same reason. Those with no blame are left out."""
    groups: dict[Hashable, tuple[Blame, list[_Item]]] = {}
    for item in items:
        if found := blame(item):
            key = line_of(found.location), found.message, found.excuse
            groups.setdefault(key, (found, []))[1].append(item)
    return list(groups.values())
