"""Walks from recorded values back to what they were computed from."""

from collections.abc import Callable, Iterable

from torchrules.diagnostics._record.facts import Leaf, Value

#: The ops that stop a gradient on purpose.
STOPS = frozenset({"detach", "data"})


def ancestry(
    values: Iterable[Value], follow: Callable[[Value, Value], bool] = lambda *_: True
) -> list[Value]:
    """The values and all they came from, nearest first, along the edges that `follow(value, parent)` allows."""
    found = list(dict.fromkeys(values))
    seen = set(found)
    for value in found:
        for parent in value.parents:
            if parent not in seen and follow(value, parent):
                seen.add(parent)
                found.append(parent)
    return found


def is_connected(value: Value, parent: Value) -> bool:
    """Whether a gradient for `value` would go on to `parent`."""
    if value.call is not None and parent in value.call.refused:
        return False
    return value.tracked and parent.tracked and value.leaf is None


def leaves_behind(*values: Value) -> list[Leaf]:
    """The leaves that a gradient for these values would get to, each once."""
    return list(dict.fromkeys(each.leaf for each in ancestry(values, is_connected) if each.leaf))


def leaves_used_by(value: Value) -> list[Leaf]:
    """Among the op's own operands."""
    return [parent.leaf for parent in value.parents if parent.leaf]


def parameters_used_by(value: Value) -> list[Leaf]:
    return [leaf for leaf in leaves_used_by(value) if leaf.is_parameter]


def tracked_parents(value: Value) -> list[Value]:
    return [parent for parent in value.parents if parent.tracked]


def by_age(value: Value) -> int:
    """A key that sorts the oldest first."""
    return value.serial
