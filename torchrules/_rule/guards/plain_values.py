"""Find the Python numbers, arrays and foreign objects that `forward` hands to a derivative.

If they were computed from an input, they are residuals with no history, like tensors.
"""

import inspect
import numbers
import types

import torch

from torchrules._rule.reading.slots import Slot
from torchrules._rule.record import Outcome, Record
from torchrules._structures.layout import Branch, Constant, Node

_DISCRETE = (
    *(numbers.Integral, str, bytes, type(None), slice, range, type, types.ModuleType),
    *(torch.dtype, torch.device, torch.layout, torch.SymInt, torch.SymBool),
)


def first_plain(call: Record, outcome: Outcome) -> str | None:
    """The name of something that a derivative asks for, and that holds such a value."""
    asked = [("out", outcome.out)] if "out" in call.definition.asked else []
    return next((name for name, slot in (*outcome.residuals, *asked) if _in_slot(call, slot)), None)


def _in_slot(call: Record, slot: Slot) -> bool:
    if slot.kind == "tuple":
        return any(_in_slot(call, part) for part in slot.rest)
    if slot.kind == "constant":
        return _varies(call, slot.rest)
    return slot.kind == "structure" and _in_node(call, slot.rest.root)


def _in_node(call: Record, node: Node) -> bool:
    if not isinstance(node, Branch):
        return isinstance(node, Constant) and _varies(call, node.value)
    if node.kind == "array":
        return node.context[0].kind in "fc"
    return any(_in_node(call, child) for child in node.children)


def _varies(call: Record, value: object) -> bool:
    if isinstance(value, tuple):
        return any(_varies(call, item) for item in value)
    is_given = any(value is slot.rest for slot in call.slots)
    return not (is_given or isinstance(value, _DISCRETE) or inspect.isroutine(value))
