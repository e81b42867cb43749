"""What autograd and the transforms see of a rule: tensors in, tensors out, and two linear maps."""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from torchrules._events import Mode

#: Tangents or cotangents, `None` where absent.
Seeds = Sequence[Tensor | None]


def spread(tensors: Seeds, present: Sequence[bool]) -> Seeds:
    """The tensors in order, with `None` wherever one is not present."""
    remaining = iter(tensors)
    return [next(remaining) if is_present else None for is_present in present]


class Primitive(abc.ABC):
    """One application. It holds no tensor, so the graph node that holds it makes no cycle."""

    name: str
    #: Makes the graph node, whose class gives it its name.
    attach: Callable[..., Any]
    #: Set by `forward`: which of the inputs and results, counted in that order, the derivatives need.
    kept: Sequence[int] = ()
    #: Set by `forward`: how many results are outputs. The others are residuals.
    output_count: int = 1
    #: Whether residuals have derivatives of their own.
    recompute = False
    #: Set by `forward`: the inputs whose histories the node must not lead to.
    unlinked: Sequence[int] = ()
    #: Set by `forward`: by its position, each output that is an input changed in place, with that input's index.
    dirty: Mapping[int, int] = {}
    #: The inputs that later calls will change in place, so that only a copy can be saved.
    state: Sequence[int] = ()
    #: Whether `forward` must run under vmap even if no input is batched.
    random = False

    @abc.abstractmethod
    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]: ...

    @abc.abstractmethod
    def vjp(self, saved: Sequence[Tensor], cotangents: Seeds, needs: Sequence[bool]) -> Seeds: ...

    @abc.abstractmethod
    def jvp(self, saved: Sequence[Tensor], tangents: Seeds) -> Seeds: ...

    def run(self, mode: Mode, work: Callable[[], Seeds]) -> Seeds:
        """Do `work`, which is one run in the direction that the user asked for."""
        return work()

    def returns_views(self) -> bool:
        """Whether an output in an input's memory stays a view, which torch then refuses to change with a history."""
        return False

    def incidental(self, inputs: Sequence[Tensor], is_checkpointed: bool) -> set[int]:
        """The inputs to hold and not save: those that autograd refuses, or that a checkpoint's rerun may lack."""
        return set()

    def will_differentiate(self, wanted: Sequence[bool]) -> None:
        """Called before `forward` by each level that is going to use a derivative, with the inputs that it follows."""
        return None
