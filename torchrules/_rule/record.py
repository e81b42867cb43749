"""What is known of one application of a rule, apart from its tensors."""

import contextlib
import copy
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchrules._rule.definition import Definition, Method
from torchrules._rule.primitive import Primitive
from torchrules._rule.slots import CONSTANT_TYPES, Meta, Slot
from torchrules._torch.eager import autocast_active


class Outcome(NamedTuple):
    """How `forward`'s results fit together."""

    out: Slot
    residuals: tuple[tuple[str, Slot], ...] = ()


class Record(Primitive):
    #: Set by `forward`.
    outcome: Outcome
    input_metas: list[Meta]
    result_metas: list[Meta]
    #: The device types on which `forward` ran under autocast, and to which dtype.
    autocast: tuple[tuple[str, torch.dtype], ...] = ()

    def __init__(self, definition: Definition, slots: Sequence[Slot]) -> None:
        self.definition = definition
        self.name = definition.name
        self.recompute = definition.recompute
        self.random = definition.random
        #: One for each of `definition.arguments`.
        self.slots = slots

    def is_closed(self, method: Method) -> bool:
        """Whether `method` can reach only torch, and the tensors and plain values that it is given."""
        for slot in self.slots:
            if slot.kind != "tensor" and not (slot.kind == "constant" and type(slot.rest) in CONSTANT_TYPES):
                return False
        return method.reach.is_closed()

    @property
    def input_slots(self) -> Sequence[Slot]:
        return self.slots[: len(self.definition.inputs)]

    def differentiable(self) -> list[int]:
        """The indices of the tensors of the inputs that are not declared constant."""
        pairs = zip(self.definition.inputs, self.slots)
        return [
            at for name, slot in pairs if name not in self.definition.nondifferentiable for at in slot.indices
        ]

    def input_paths(self) -> list[str]:
        return [
            path for name, slot in zip(self.definition.arguments, self.slots) for path in slot.paths(name)
        ]

    def result_paths(self) -> list[str]:
        named = (("out", self.outcome.out), *self.outcome.residuals)
        return [path for name, slot in named for path in slot.paths(name)]

    def with_output(self, meta: Meta) -> "Record":
        twin = copy.copy(self)
        twin.result_metas = [meta, *self.result_metas[1:]]
        return twin

    def note_autocast(self, tensors: Sequence[Tensor]) -> None:
        if autocast_active():
            kinds = _autocast_kinds(tensors)
            self.autocast = tuple(
                (k, torch.get_autocast_dtype(k)) for k in kinds if torch.is_autocast_enabled(k)
            )

    def autocast_as_in_forward(
        self, tensors: Sequence[Tensor | Meta]
    ) -> contextlib.AbstractContextManager[object]:
        if not self.autocast and not autocast_active():
            return _NOTHING
        dtypes = dict(self.autocast)
        stack = contextlib.ExitStack()
        for kind in _autocast_kinds(tensors):
            stack.enter_context(torch.autocast(kind, dtypes.get(kind), enabled=kind in dtypes))
        return stack


_NOTHING = contextlib.nullcontext()


def _autocast_kinds(tensors: Sequence[Tensor | Meta]) -> list[str]:
    return sorted(filter(torch.amp.is_autocast_available, {tensor.device.type for tensor in tensors}))
