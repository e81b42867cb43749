"""What remains of a structure when its tensors are taken out.

Exported programs hold pickles of these classes, so their names and fields must stay.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

#: How a part is reached from its parent: ("attribute", "weight"), ("item", 0), ("cell", "scale"), ...
Key = tuple[str, Any]


class ByReference:
    """Its instances are constants: never looked into, never copied."""

    def shared(self) -> list[Any]:
        """The user's own objects that it passes along."""
        return []


class Leaf(NamedTuple):
    number: int


class Constant(NamedTuple):
    type_name: str  # So that 1, 1.0 and True differ.
    value: Any


class Backlink(NamedTuple):
    """An enclosing object, as a method or closure that it owns refers to it."""

    path: str


class Original:
    """The tensor-free object that a branch is a snapshot of. It is no part of a layout's value."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return other is None or isinstance(other, Original)

    def __hash__(self) -> int:
        return hash(None)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def __repr__(self) -> str:
        return "None"


class Branch(NamedTuple):
    kind: str
    cls: Any
    context: Any
    path: str  # Of its first appearance, which tells an object that appears twice from two alike.
    keys: tuple[Key, ...]
    children: tuple["Node", ...]
    holds_tensors: bool
    original: Original | None


Node = Leaf | Constant | Backlink | Branch


class Layout(NamedTuple):
    name: str
    root: Node
    paths: tuple[str, ...]
    frozen: tuple[bool, ...]  # For each leaf, whether it is a buffer or a frozen parameter.
    tied: tuple[int, ...]  # The numbers of the leaves that appear more than once.


def holds_tensors(node: Node) -> bool:
    return node.holds_tensors if isinstance(node, Branch) else not isinstance(node, Constant)


def walk(node: Node) -> list[Node]:
    """The node and all those under it, parents first."""
    nodes = [node]
    for each in nodes:
        if isinstance(each, Branch):
            nodes += each.children
    return nodes


def without_originals(node: Node, ids: Collection[int]) -> Node:
    """The node, made to build new objects in place of these tensor-free ones."""
    if not ids or not isinstance(node, Branch):
        return node
    original = None if node.original and id(node.original.value) in ids else node.original
    return node._replace(
        children=tuple(without_originals(each, ids) for each in node.children), original=original
    )


def contains(node: Node, cls: type) -> bool:
    """Whether some part that holds tensors is an instance of `cls`."""
    if not isinstance(node, Branch) or not node.holds_tensors:
        return False
    return issubclass(node.cls or object, cls) or any(contains(child, cls) for child in node.children)


def step_text(key: Key) -> str:
    """A key as it reads in a path."""
    step, name = key
    if step == "item":
        return f"[{name!r}]"
    if step == "argument":
        return f".args[{name}]"
    if step == "keyword":
        return f".keywords[{name!r}]"
    return f".{name}"
