"""The calls that generated code serves, and what it calls each of their parts."""

import types
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchrules._rule.guards.cuts import mentions_no_cut
from torchrules._rule.reading.definition import Definition
from torchrules._rule.reading.slots import CONSTANT_TYPES
from torchrules._rule.record import Outcome

_PLAIN = (Tensor, torch.nn.Parameter)
_FUNCTIONS = (types.FunctionType, types.BuiltinFunctionType)
#: An option of these types is taken as it is, in a call where it `holds_only_constants`.
_HOLDERS = (tuple, torch.Size, *_FUNCTIONS)


def holds_only_constants(option: Any) -> bool:
    """Otherwise it must be taken apart, since what it holds may change before backward."""
    kind = type(option)
    if kind is tuple or kind is torch.Size:
        return all(
            type(item) in CONSTANT_TYPES or (type(item) is tuple and holds_only_constants(item))
            for item in option
        )
    if kind is types.FunctionType:
        defaults = (*(option.__defaults__ or ()), *(option.__kwdefaults__ or {}).values())
        return not option.__closure__ and holds_only_constants(defaults)
    return option.__self__ is None or isinstance(option.__self__, (type, types.ModuleType))


def takes_common_arguments(definition: Definition, kinds: Sequence[type]) -> bool:
    inputs, options = kinds[: len(definition.inputs)], kinds[len(definition.inputs) :]
    varied = [
        kind for name, kind in zip(definition.inputs, inputs) if name not in definition.nondifferentiable
    ]
    return (
        not (definition.packed_input or definition.packed_option)
        and (definition.forward.opaque or not definition.forward.may_write_unseen)
        and any(kind in _PLAIN for kind in varied)
        and all(kind in _PLAIN or kind in CONSTANT_TYPES for kind in inputs)
        and all(kind in CONSTANT_TYPES or kind in _HOLDERS for kind in options)
        # A function can reach a captured tensor, which in an opaque forward only watching would show.
        and not (definition.forward.opaque and any(kind in _FUNCTIONS for kind in options))
    )


def gives_common_results(definition: Definition, outcome: Outcome) -> bool:
    outputs = outcome.out.rest if outcome.out.kind == "tuple" else [outcome.out]
    slots = [*outputs, *(slot for _, slot in outcome.residuals)]
    keeps_all = tuple(name for name, _ in outcome.residuals) == definition.residuals
    return keeps_all and all(slot.kind == "tensor" for slot in slots)


class Pattern:
    """The types of a call's arguments, and the form of its results."""

    def __init__(self, definition: Definition, kinds: Sequence[type], outcome: Outcome) -> None:
        self.outcome = outcome
        self.opaque = definition.forward.opaque
        self.returns_tuple = outcome.out.kind == "tuple"
        self.is_single = not (self.returns_tuple or outcome.residuals)
        derivative = definition.partials or definition.vjp
        needs_copies = derivative and (derivative.may_write_unseen or derivative.reach.runs_autograd)
        #: `None` if every backward takes the general path.
        self.derivative = None if needs_copies else derivative
        is_simple = self.is_single and all(kind in _PLAIN or kind in CONSTANT_TYPES for kind in kinds)
        #: Whether the derivative can run unwatched where it may be differentiated in turn.
        self.cuts_nothing = bool(is_simple and self.derivative and mentions_no_cut(self.derivative))
        self.serves_func_grad = self.cuts_nothing and not (definition.random or self.opaque)
        #: Whether `forward` may return a tensor that it did not make, which must not be given a history.
        self.may_borrow = not definition.forward.reach.finds_no_tensor() or any(
            kind in _FUNCTIONS for kind in kinds
        )

        # The user's names.
        pairs = list(zip(definition.arguments, kinds))
        self.tensors = [name for name, kind in pairs if kind in _PLAIN]
        self.constants = [name for name, kind in pairs if kind not in _PLAIN]
        self.holders = [name for name, kind in pairs if kind in _HOLDERS]
        self.varied = [name for name in self.tensors if name not in definition.nondifferentiable]
        self.residuals = definition.residuals

        # The generated code's variables.
        numbers = range(outcome.out.stop) if self.returns_tuple else [""]
        kept = [f"{name}_arg" for name in self.residuals]
        self.given = {name: f"{name}_copy" if self.opaque else f"{name}_bare" for name in self.tensors}
        self.outputs = [f"out{number}" for number in numbers]
        self.results = self.outputs + kept
        self.cotangents = [f"grad{number}" for number in numbers]
        self.of_residuals = [f"{name}_cotangent" for name in self.residuals]
        #: In the order of `Call.kept`.
        self.saved = [f"{name}_arg" for name in self.tensors if definition.saves(name, outcome.residuals)]
        self.saved += self.results if "out" in definition.asked else kept
