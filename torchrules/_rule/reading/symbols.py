"""The symbolic numbers in a rule's arguments and output, which a graph must carry beside the tensors."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrules._rule.reading.slots import SYMBOLS, Slot
from torchrules._structures.layout import Branch, Constant, Leaf, Node
from torchrules._structures.tree import flatten
from torchrules._torch import compiler, functorch

PLAIN_TYPES: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


def with_constants(node: Node, change: Callable[[Constant], Node]) -> Node:
    """The node, with each constant under it replaced."""
    if isinstance(node, Constant):
        return change(node)
    if not isinstance(node, Branch):
        return node
    children = tuple(with_constants(child, change) for child in node.children)
    is_same = all(new is old for new, old in zip(children, node.children))
    return node if is_same else node._replace(children=children, original=None)


def has_symbols(value: Any) -> bool:
    parts = (value.start, value.stop, value.step) if type(value) is slice else value
    return any(map(has_symbols, parts)) if type(parts) in (tuple, torch.Size) else isinstance(value, SYMBOLS)


def specialised(value: Any) -> Any:
    """The value that a symbolic one has now. The graph is then guarded on that."""
    if type(value) is slice:
        return slice(*map(specialised, (value.start, value.stop, value.step)))
    return PLAIN_TYPES[type(value)](value) if type(value) in PLAIN_TYPES else value


def with_values(slot: Slot, change: Callable[[Any], Any]) -> Slot:
    """The slot, with `change` applied to each of its constants, and to each item of one that is a tuple."""

    def changed(value: Any) -> Any:
        return type(value)(map(changed, value)) if type(value) in (tuple, torch.Size) else change(value)

    def constant(node: Constant) -> Constant:
        value = changed(node.value)
        return (
            node
            if value is node.value and node.type_name == type(value).__name__
            else Constant(type(value).__name__, value)
        )

    if slot.kind == "structure":
        return slot._replace(rest=slot.rest._replace(root=with_constants(slot.rest.root, constant)))
    if slot.kind == "tuple":
        return slot._replace(rest=tuple(with_values(part, change) for part in slot.rest))
    return slot._replace(rest=changed(slot.rest)) if slot.kind == "constant" else slot


def on_the_record(out: Slot, tensors: Sequence[Tensor], numbers: Sequence[Any]) -> Slot:
    """The output, with its symbolic numbers worked out again where the tracer sees it, from these sizes and numbers."""
    if not any(map(has_symbols, out.code())):
        return out
    known = [*(size for tensor in tensors for size in functorch.raw(tensor).shape), *numbers]

    def again(value: Any) -> Any:
        is_known = isinstance(value, SYMBOLS) and not compiler.unknowns_in([value], SYMBOLS)
        found = compiler.worked_out_from(value, known) if is_known else value
        return specialised(value) if found is None else found

    return with_values(out, again)


class OutputNumbers(NamedTuple):
    """How an output with symbolic numbers is built from its tensors, followed by those numbers."""

    slot: Slot
    #: The positions of those among all its constants. In a later run they may be plain numbers.
    positions: list[int]

    @classmethod
    def of(cls, out: Slot, tensors: list[Tensor]) -> "OutputNumbers | None":
        if not any(map(has_symbols, out.code())):
            return None
        layout = flatten(out.build(tensors), "out", ties=False)[1]
        seen: list[Constant] = []
        positions: list[int] = []

        def change(node: Constant) -> Node:
            seen.append(node)
            if not isinstance(node.value, (torch.SymInt, torch.SymFloat)):
                return node._replace(value=specialised(node.value)) if has_symbols(node.value) else node
            positions.append(len(seen) - 1)
            return Leaf(len(tensors) + len(positions) - 1)

        root = with_constants(layout.root, change)
        return cls(Slot("structure", 0, len(tensors) + len(positions), layout._replace(root=root)), positions)

    def numbers(self, out: Slot, tensors: Sequence[Tensor]) -> list[Any]:
        """Those numbers in one run's output."""
        root = flatten(out.build(tensors), "out", ties=False)[1].root
        seen: list[Any] = []
        with_constants(root, lambda node: seen.append(node.value) or node)  # type: ignore[func-returns-value]
        return [seen[at] for at in self.positions]
