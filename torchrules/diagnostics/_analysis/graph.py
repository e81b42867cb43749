"""Walks the graph of recorded values backwards."""

from collections.abc import Callable, Iterable

from torchrules.diagnostics._record.facts import LeafFacts, Pass, Value
from torchrules.diagnostics._record.stacks import Stack

#: The ops that stop a gradient on purpose.
STOPS = frozenset({"detach", "data"})


def ancestry(
    values: Iterable[Value], follow: Callable[[Value, Value], bool] = lambda *_: True
) -> list[Value]:
    """The values and all that they were computed from, nearest first, along edges that `follow` allows."""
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


def is_cut(value: Value, parent: Value) -> bool:
    """Whether `parent` has a graph, and `value`, which was computed from it, has none or starts a new one."""
    return parent.tracked and (not value.tracked or value.leaf is not None)


def connected(values: Iterable[Value]) -> list[Value]:
    """The values and all that a gradient for them would get to, nearest first."""
    return ancestry(values, is_connected)


def leaves_behind(*values: Value) -> list[LeafFacts]:
    """The leaves that a gradient for these values would get to, each once."""
    return list(dict.fromkeys(each.leaf for each in connected(values) if each.leaf))


def leaves_used_by(value: Value) -> list[LeafFacts]:
    """The leaves among the operands of the op that made the value."""
    return [parent.leaf for parent in value.parents if parent.leaf]


def parameters_used_by(value: Value) -> list[LeafFacts]:
    return [leaf for leaf in leaves_used_by(value) if leaf.is_parameter]


def tracked_parents(value: Value) -> list[Value]:
    return [parent for parent in value.parents if parent.tracked]


def by_age(value: Value) -> int:
    """A sort key that puts the oldest value first."""
    return value.serial


def is_under_torch_func(stack: Stack) -> bool:
    return any("_functorch" in site.code.co_filename for site in stack)


def carried_over(during: Pass, *needed: Value) -> tuple[Value, Value] | None:
    """The edge from this step to an earlier step's tensor, by which backward gets to a needed value."""
    return crossing(during, needed, lambda value: value.epoch < during.previous)


def crossing(
    during: Pass, needed: Iterable[Value], is_old: Callable[[Value], bool]
) -> tuple[Value, Value] | None:
    """The first edge from a value that is not old to one that is, with a needed value behind it."""
    new = ancestry(during.roots, lambda value, parent: is_connected(value, parent) and not is_old(parent))
    edges = [
        (value, parent)
        for value in sorted(new, key=by_age)
        for parent in value.parents
        if is_connected(value, parent) and not parent.leaf and is_old(parent)
    ]
    wanted = set(needed)
    return next((edge for edge in edges if not wanted.isdisjoint(connected([edge[1]]))), None)


def is_made_once(during: Pass, old: Value) -> bool:
    """Whether the old tensor comes from before the loop, unlike a state that each step computes anew."""
    recent = ancestry(during.roots, lambda _, parent: parent.epoch >= during.previous)
    repeated = {value.site for value in recent}
    return all(value.site not in repeated for value in connected([old]) if not value.leaf)
