"""Values with their tensors taken out: the arguments, the output and the residuals of one call."""

import enum
import inspect
import numbers
import types
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrules._errors import RuleError
from torchrules._structures.dtypes import is_inexact
from torchrules._structures.layout import Branch, Constant, Layout, Leaf, Node, holds_tensors, walk
from torchrules._structures.matching import leaves_like
from torchrules._structures.tree import flatten, is_like, leaf_paths, rebuild
from torchrules._torch.functorch import raw
from torchrules._torch.sharding import Sharding, sharding_of

CONSTANT_TYPES = frozenset({int, float, bool, complex, str, type(None), torch.dtype, torch.device})
_DISCRETE = (
    *(numbers.Integral, str, bytes, type(None), slice, range, type, types.ModuleType, enum.Enum),
    *(torch.dtype, torch.device, torch.layout, torch.Size, torch.SymInt, torch.SymBool),
)
SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)


class Meta(NamedTuple):
    shape: Sequence[int]
    dtype: torch.dtype
    device: torch.device
    #: For a DTensor.
    sharding: Sharding | None = None

    def zeros(self) -> Tensor:
        if self.sharding:
            return self.sharding.zeros(self.shape, self.dtype)
        return torch.zeros(self.shape, dtype=self.dtype, device=self.device)

    def summed(self) -> "Meta":
        """The meta of a derivative of this tensor, in which a DTensor has no sum pending."""
        return self._replace(sharding=self.sharding.summed()) if self.sharding else self

    def broadcast_zeros(self) -> Tensor:
        """Zeros that take no memory, and so cannot be written to."""
        if self.sharding:
            return self.zeros()
        return torch.zeros((), dtype=self.dtype, device=self.device).expand(self.shape)


def meta_of(tensor: Tensor) -> Meta:
    sharding = None if type(tensor) in (Tensor, torch.nn.Parameter) else sharding_of(tensor)
    # Half the cost of `Meta()`.
    return tuple.__new__(Meta, (tensor.shape, tensor.dtype, tensor.device, sharding))


def or_zeros(seed: Tensor | None, meta: Meta | None) -> Tensor | None:
    """A tangent or cotangent as a derivative gets it: zeros if it is absent, unless it can have none."""
    return meta.zeros() if seed is None and meta and is_inexact(meta) else seed


class Edited(NamedTuple):
    """A structure as `forward` left it."""

    layout: Layout
    #: For each leaf, the index of the input that it is, or else the new tensor itself.
    sources: Sequence[int | Tensor]
    #: For each leaf, the index of the input whose derivative stands there: itself, or one that it has replaced.
    inputs: Sequence[int | None]


class Slot(NamedTuple):
    """One value, whose tensors are `start:stop` in a flat list."""

    #: "tensor"; "constant"; "tuple", of slots that are independent of each other; "structure"; "edited", for a
    #: structure as `forward` left it; or "ticketed", for a residual that only its ticket leads to.
    kind: str
    start: int
    stop: int
    #: The constant; the tuple's slots; the structure's layout; or an `Edited`.
    rest: Any = None

    @property
    def indices(self) -> range:
        return range(self.start, self.stop)

    def build(self, tensors: Sequence[Any], built: dict[str, Any] | None = None) -> Any:
        """The value around these tensors. `built` is filled with each part of a structure, by its path."""
        kind = self.kind
        if kind == "tensor":
            return tensors[self.start]
        if kind == "constant":
            return self.rest
        if kind == "tuple":
            return tuple([slot.build(tensors) for slot in self.rest])
        if kind == "edited":
            layout, sources, _ = self.rest
            # A transform that has ended since may have wrapped what `forward` stored.
            return rebuild(layout, [tensors[s] if type(s) is int else raw(s) for s in sources], built)
        return rebuild(self.rest, tensors[self.start : self.stop], built)

    def build_seed(self, seeds: Sequence[Tensor | None]) -> Any:
        """The value's tangent or cotangent, in which a constant's is `None`."""
        if self.kind == "tuple":
            return tuple([slot.build_seed(seeds) for slot in self.rest])
        if self.kind == "edited":
            layout, sources, inputs = self.rest
            return rebuild(
                layout,
                [torch.zeros_like(raw(s)) if at is None else seeds[at] for s, at in zip(sources, inputs)],
            )
        return self.build(seeds) if self.stop > self.start else None

    def parts(self) -> list["Slot"]:
        """The slots that a tuple is made of, however deep; or else this slot alone."""
        return [part for slot in self.rest for part in slot.parts()] if self.kind == "tuple" else [self]

    def nodes(self) -> list[Node]:
        """The nodes of the layouts of its structures, and a node for each of its constants."""
        roots = [
            s.rest.root if s.kind == "structure" else Constant("", s.rest)
            for s in self.parts()
            if s.kind != "tensor"
        ]
        return [node for root in roots for node in walk(root)]

    def parameters(self) -> set[int]:
        """The indices of the tensors in a structure that a module has as parameters, whatever their class."""
        branches = (node for node in self.nodes() if isinstance(node, Branch))
        members = (pair for node in branches for pair in zip(node.keys, node.children))
        return {
            self.start + each.number for key, each in members if key[0] == "parameter" and type(each) is Leaf
        }

    def code(self) -> list[Any]:
        """The classes, functions and other constants in the value."""
        nodes = self.nodes()
        branches = [each for node in nodes if isinstance(node, Branch) for each in (node.cls, node.context)]
        return [*branches, *(node.value for node in nodes if isinstance(node, Constant))]

    def paths(self, name: str) -> list[str]:
        if self.kind == "tuple":
            return [path for at, slot in enumerate(self.rest) for path in slot.paths(f"{name}[{at}]")]
        if self.kind == "structure":
            return leaf_paths(self.rest._replace(name=name))
        return [name] * len(self.indices)

    def part(self, steps: Sequence[Any]) -> list[int] | None:
        """The indices of the tensors under these keys, positions and fields; or `None` if there is no such part."""
        if not steps:
            return list(self.indices)
        if self.kind == "tuple":
            is_there = type(steps[0]) is int and -len(self.rest) <= steps[0] < len(self.rest)
            return self.rest[steps[0]].part(steps[1:]) if is_there else None
        node: Any = self.rest.root if self.kind == "structure" else None
        for step in steps:
            names = [name for _, name in node.keys] if isinstance(node, Branch) else []
            is_position = names and node.kind in ("tuple", "list") and type(step) is int
            if step not in names and not (is_position and -len(names) <= step < len(names)):
                return None
            node = node.children[step if is_position else names.index(step)]
        return [self.start + leaf.number for leaf in walk(node) if isinstance(leaf, Leaf)]

    def read(self, derivative: Any, name: str, partial: bool = False) -> list[Any]:
        """What a derivative of this value holds for each of its tensors. A `partial` one may hold numbers."""
        if self.kind == "tensor":
            return [derivative]
        if self.start == self.stop:
            return []
        if self.kind == "structure":
            return leaves_like(self.rest, derivative, name, numbers=partial)
        if self.kind == "edited":
            layout = self.rest.layout._replace(root=_of_inputs(self.rest.layout.root, self.rest.inputs))
            found = dict(zip(self.rest.inputs, leaves_like(layout, derivative, name, numbers=partial)))
            return [found.get(index, 0) for index in self.indices]
        if derivative is None or isinstance(derivative, (int, float)):
            return [derivative] * len(self.indices)
        if not isinstance(derivative, (tuple, list)) or len(derivative) != len(self.rest):
            raise RuleError(
                f"`{name}` should be a tuple of {len(self.rest)}, but is {describe(derivative)}.\n"
                "Give one value for each of its items."
            )
        parts = enumerate(zip(self.rest, derivative))
        return [leaf for at, (slot, part) in parts for leaf in slot.read(part, f"{name}[{at}]", partial)]


def _of_inputs(node: Node, inputs: Sequence[int | None]) -> Node:
    """An edited structure's node without the tensors that `forward` added, for which no gradient is asked."""
    if isinstance(node, Branch):
        children = tuple(_of_inputs(child, inputs) for child in node.children)
        return node._replace(children=children, holds_tensors=any(map(holds_tensors, children)))
    return Constant("", None) if isinstance(node, Leaf) and inputs[node.number] is None else node


def take(
    value: Any,
    name: str,
    tensors: list[Tensor],
    ties: bool = True,
    whole: Callable[[Any], bool] | None = None,
) -> Slot:
    """Append the tensors of `value` to `tensors`, and return its slot. Parts that are `whole` stay constants."""
    start = len(tensors)
    if isinstance(value, Tensor):
        tensors.append(value)
        return Slot("tensor", start, start + 1)
    if type(value) in CONSTANT_TYPES or is_size(value):
        return Slot("constant", start, start, value)
    leaves, layout = flatten(value, name, ties=ties, whole=whole)
    tensors.extend(leaves)
    return Slot("structure", start, len(tensors), layout)


def take_each(values: Sequence[Any], name: str, tensors: list[Tensor], ties: bool = True) -> Slot:
    """Take each item of `*xs`, or of a tuple of outputs, on its own, so that a repeated tensor counts each time."""
    start = len(tensors)
    slots = tuple([take(value, f"{name}[{at}]", tensors, ties) for at, value in enumerate(values)])
    return Slot("tuple", start, len(tensors), slots)


def can_be_reused(slot: Slot) -> bool:
    """Whether the slot says nothing of its value that `tensors_like` does not check."""
    layouts = [part.rest for part in slot.parts() if part.kind == "structure"]
    has_originals = any(isinstance(node, Branch) and node.original for node in slot.nodes())
    return not (has_originals or any(any(each.frozen) for each in layouts))


def tensors_like(slots: Sequence[Slot], values: Sequence[Any]) -> list[Tensor] | None:
    """The tensors of these values, if they are distinct and all else is as in the slots. It is quicker than `take`."""
    tensors: list[Tensor] = []
    for slot, value in zip(slots, values):
        if slot.kind == "structure":
            fits = not slot.rest.tied and is_like(slot.rest.root, value, tensors)
        elif slot.kind == "tensor":
            fits = isinstance(value, Tensor)
            tensors.append(value)
        else:
            fits = slot.rest is value
        if not fits:
            return None
    return tensors if len(set(map(id, tensors))) == len(tensors) else None


def copy_of(value: Any) -> Any:
    """The value around clones of its tensors, which a method may then change."""
    tensors: list[Tensor] = []
    return take(value, "value", tensors).build([tensor.clone() for tensor in tensors])


def with_copies(options: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    """The options, with a copy of each of those that are named."""
    return {name: copy_of(value) if name in names else value for name, value in options.items()}


def is_size(value: Any) -> bool:
    """Whether it is a symbolic number, or a tuple of numbers."""
    if type(value) is tuple or type(value) is torch.Size:  # Dynamo cannot compare every class with `in`.
        return all([_is_number(item) for item in value])  # noqa: C419 (for Dynamo)
    return isinstance(value, SYMBOLS)


def _is_number(value: object) -> bool:
    return isinstance(value, (int, float, torch.SymInt, torch.SymFloat))


def holds_real_numbers(value: object) -> bool:
    """Whether a value may hold floating-point numbers outside any tensor, which then have no history."""
    try:
        return layout_holds_real_numbers(flatten(value, "value")[1].root)
    except RuleError:
        return True


def layout_holds_real_numbers(node: Node, has_whole_parts: bool = False) -> bool:
    if isinstance(node, Constant) and has_whole_parts:
        return holds_real_numbers(node.value)
    if isinstance(node, Branch) and node.kind == "table":
        return float in map(type, node.context[1])
    if isinstance(node, Branch):
        return (
            node.context[0].kind in "fc"
            if node.kind == "array" and not node.children
            else any(layout_holds_real_numbers(child, has_whole_parts) for child in node.children)
        )
    return isinstance(node, Constant) and not (
        isinstance(node.value, _DISCRETE) or inspect.isroutine(node.value)
    )


def describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    if isinstance(value, (tuple, list)):
        return f"a {type(value).__name__} of {len(value)}"
    return repr(value) if value is None or _is_number(value) else f"of type {type(value).__name__}"


def originals_in(slots: Sequence[Slot]) -> list[Any]:
    """The caller's own objects in these arguments that hold no tensor."""
    nodes = (node for slot in slots for node in slot.nodes() if isinstance(node, Branch))
    return [node.original.value for node in nodes if node.original]
