"""What is known of one application of a rule, apart from its tensors."""

import copy
from collections.abc import Sequence
from typing import NamedTuple

from torchrules._rule.primitives.autocast import State
from torchrules._rule.primitives.primitive import Primitive
from torchrules._rule.reading.definition import Definition, Method
from torchrules._rule.reading.slots import CONSTANT_TYPES, Meta, Slot
from torchrules._torch.compiler import tracing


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
    #: That of `forward`.
    autocast: State = ()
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
        self.has_plain_arguments = True
        for slot in slots:
            if slot.kind != "tensor" and not (slot.kind == "constant" and type(slot.rest) in CONSTANT_TYPES):
                self.has_plain_arguments = False

    def is_closed(self, method: Method) -> bool:
        """Whether `method` can reach only torch, and the tensors and plain values that it is given."""
        return self.has_plain_arguments and method.reach.is_closed()

    def finds_no_tensor(self, method: Method) -> bool:
        """Whether `method` can reach no tensor but those that it is given."""
        return self.has_plain_arguments and method.reach.finds_no_tensor()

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
