"""What is known of one application of a rule, apart from its tensors."""

import contextlib
import copy
import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from torchrules._rule.definition import Definition, Method
from torchrules._rule.primitive import Primitive
from torchrules._rule.slots import CONSTANT_TYPES, Meta, Slot
from torchrules._torch.compiler import tracing
from torchrules._torch.eager import autocast_active


class Outcome(NamedTuple):
    """How `forward`'s results fit together."""

    out: Slot
    residuals: tuple[tuple[str, Slot], ...] = ()
    #: What holds values that left torch. The last residual is then a zero that stands for them.
    plain: str | None = None


ONE_TENSOR = Outcome(Slot("tensor", 0, 1))


class Record(Primitive):
    #: Set by `forward`.
    outcome: Outcome
    input_metas: list[Meta]
    result_metas: list[Meta]
    #: The device types on which `forward` ran under autocast, and to which dtype.
    autocast: tuple[tuple[str, torch.dtype], ...] = ()
    #: The inputs that are `unlinked` if `forward` does not read them.
    leftovers: Sequence[int] = ()

    def __init__(self, definition: Definition, slots: Sequence[Slot]) -> None:
        self.definition = definition
        self.name = definition.name
        self.recompute = definition.recompute
        self.random = definition.random
        #: One for each of `definition.arguments`.
        self.slots = slots
        self.traced = tracing()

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

    def note_autocast(self) -> None:
        if autocast_active():
            kinds = filter(torch.is_autocast_enabled, _autocast_kinds())
            self.autocast = tuple((kind, torch.get_autocast_dtype(kind)) for kind in kinds)

    def autocast_as_in_forward(self) -> contextlib.ExitStack:
        dtypes = dict(self.autocast)
        stack = contextlib.ExitStack()
        for kind in _autocast_kinds() if dtypes or autocast_active() else ():
            if kind in dtypes or torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, dtypes.get(kind), enabled=kind in dtypes))
        return stack


@functools.cache
def _autocast_kinds() -> list[str]:
    accelerator = torch.accelerator.current_accelerator()
    return ["cpu", *filter(torch.amp.is_autocast_available, [accelerator.type] if accelerator else [])]
