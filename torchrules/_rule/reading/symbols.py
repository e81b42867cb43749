"""Symbolic numbers, which a graph carries beside the tensors, and which a method must take for plain ones."""

import builtins
import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrules._rule.reading.packages import package_of
from torchrules._rule.reading.slots import SYMBOLS, Slot
from torchrules._structures.layout import Branch, Constant, Leaf, Node
from torchrules._structures.tree import flatten
from torchrules._torch import compiler, functorch

_PLAIN: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
_COMPARISONS = ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__")
_BY_VALUE = ("__repr__", "__format__", "__hash__")
_isinstance = isinstance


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
    return _PLAIN[type(value)](value) if type(value) in _PLAIN else value


@contextlib.contextmanager
def passing_for_numbers(may_ask_types: bool, is_pure: bool) -> Iterator[None]:
    """Have the user's code take a symbolic number for a plain one: in a comparison, to `isinstance`, as text or a key.

    Code that is not pure may only be logging or caching, which must not tie the graph to one size.
    """
    patches: list[tuple[Any, str, Any]] = [(builtins, "isinstance", isinstance_of_number)] * may_ask_types
    for cls in (torch.SymInt, torch.SymFloat):
        patches += [(cls, name, _deciding(getattr(cls, name))) for name in _COMPARISONS]
        patches += [(cls, name, _by_value(getattr(cls, name), name)) for name in _BY_VALUE if is_pure]
    with contextlib.ExitStack() as stack:
        for owner, name, replacement in patches:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, replacement)
        yield


def isinstance_of_number(value: Any, classes: Any, /) -> bool:
    if _isinstance(value, classes):
        return True
    return type(value) in _PLAIN and _is_called_by_user() and _isinstance(_PLAIN[type(value)](), classes)


def _deciding(compare: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def decide(symbol: Any, other: Any) -> Any:
        if not _is_called_by_user():
            return compare(symbol, other)
        # Torch takes a subclass, such as an `IntEnum`, for no number at all.
        result = compare(symbol, +other if _isinstance(other, (int, float)) else other)
        return result if compiler.unknowns_in([result], SYMBOLS) else specialised(result)

    return decide


def _by_value(own: Callable[..., Any], name: str) -> Callable[..., Any]:
    def of_value(symbol: Any, *spec: str) -> Any:
        is_known = _is_called_by_user() and not compiler.unknowns_in([symbol], SYMBOLS)
        return getattr(specialised(symbol), name)(*spec) if is_known else own(symbol, *spec)

    return of_value


def _is_called_by_user() -> bool:
    return package_of(sys._getframe(2).f_globals.get("__name__")) not in ("torch", "torchrules", "sympy")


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
