"""Tensors that an earlier step left on a module: a cached activation, or what `weight_norm` last computed.

Their graphs may have been freed. Autograd would enter those even to deliver a zero, so one that `forward`
does not read gets no edge.
"""

import functools
from collections.abc import Iterator, Sequence

from torch import Tensor

from torchrules._errors import RuleError
from torchrules._rule.primitives.deferred import refuse_if_any
from torchrules._rule.primitives.primitive import Seeds
from torchrules._rule.reading.slots import Slot
from torchrules._rule.record import Record
from torchrules._structures.layout import Branch, Leaf, Node


def stale_candidates(structures: Sequence[Slot], tensors: Sequence[Tensor]) -> list[int]:
    """The indices of the tensors with a history that are attributes or buffers of a module."""
    found: list[int] = []
    for slot in structures:
        if not all(tensors[index].is_leaf for index in slot.indices):
            found += [index for index in attributes_in(slot) if not tensors[index].is_leaf]
    return found


def attributes_in(structure: Slot) -> set[int]:
    """The indices of the tensors that are nothing but attributes or buffers of a module."""
    others = {structure.start + number for number in _members(structure.rest.root, False)}
    return set(structure.indices) - others


def refuse_stale_gradients(call: Record, indices: Sequence[int], gradients: Seeds) -> Seeds:
    """`gradients`, if those that have nowhere to go are zero."""
    for index in indices:
        if (gradient := gradients[index]) is not None:
            gradients = refuse_if_any(
                "leftover", gradient.abs() > 0, functools.partial(_refusal, call, index), gradients
            )
    return gradients


def _refusal(call: Record, index: int) -> RuleError:
    return call.definition.error(
        call.definition.derivatives[0],
        f"gives a gradient to `{call.input_paths()[index]}`, which forward never read, and which was "
        "therefore taken to be left over from an earlier step.",
        "Pass that tensor as an input of its own.",
    )


def _members(node: Node, is_attribute: bool) -> Iterator[int]:
    if isinstance(node, Leaf) and not is_attribute:
        yield node.number
    elif isinstance(node, Branch) and node.holds_tensors:
        for (step, _), child in zip(node.keys, node.children):
            yield from _members(child, step != "parameter" if node.kind == "module" else is_attribute)
