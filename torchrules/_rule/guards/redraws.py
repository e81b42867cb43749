"""Catch a derivative that evaluates a module with dropout again, and so differentiates another mask."""

from collections.abc import Sequence

import torch

from torchrules._errors import RuleError
from torchrules._rule.reading.definition import Method
from torchrules._rule.reading.slots import Slot
from torchrules._rule.record import Record
from torchrules._structures.layout import Branch, Constant, Node
from torchrules._torch.functorch import Outside

#: Where torch's modules keep a probability of dropping.
_RATES = (("attribute", "p"), ("attribute", "dropout"))


def active_dropout(slots: Sequence[Slot]) -> str | None:
    """The path of a module among these arguments that has dropout switched on."""
    for slot in slots:
        if slot.kind == "tuple" and (path := active_dropout(slot.rest)):
            return path
        if slot.kind == "structure" and (node := _dropping(slot.rest.root)):
            return f"{slot.rest.name}{node.path}"
    return None


def random_state() -> list[list[int]]:
    with Outside():
        on_devices = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
        return [state.tolist() for state in (torch.get_rng_state(), *on_devices)]


def redrawn(call: Record, method: Method, path: str) -> RuleError:
    return call.definition.error(
        method,
        f"draws new random numbers while `{path}` has dropout on, so its masks are not those of forward.",
        "Put the module in eval mode, or repeat forward's draws inside torch.random.fork_rng().",
    )


def _dropping(node: Node) -> Branch | None:
    if not isinstance(node, Branch):
        return None
    if node.kind == "module":
        values = {key: part.value for key, part in zip(node.keys, node.children) if type(part) is Constant}
        rates = [values.get(key) for key in _RATES]
        if values.get(("attribute", "training")) and any(type(rate) is float and rate > 0 for rate in rates):
            return node
    return next(filter(None, [_dropping(part) for part in node.children if type(part) is Branch]), None)
