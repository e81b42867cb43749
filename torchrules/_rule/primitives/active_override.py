"""Carry an `override` block into a rule that a graph holds as one call, out of that block's sight.

It travels as one more slot, after those of the arguments.
"""

import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchrules._rule.reading.slots import Slot, take
from torchrules._torch.replays import active_modes

T = TypeVar("T")


class _StandingIn(threading.local):
    #: The rule that is being applied in place of an op that returns a view.
    for_a_view: type | None = None


standing_in = _StandingIn()


class ActiveOverride(TorchFunctionMode):
    """A mode that must also act inside the rules that are applied under it."""

    def maker(self) -> Callable[..., TorchFunctionMode] | None:
        """A structure that makes a mode like this one when it is called; or None if this one is idle.

        Given the name of a method that it cannot serve, the new mode raises where this one would act.
        """
        raise NotImplementedError

    def may_replace(self, func: object) -> bool:
        raise NotImplementedError


def is_overridden(func: object) -> bool:
    """Whether a rule may run in place of this op."""
    return any(isinstance(mode, ActiveOverride) and mode.may_replace(func) for mode in active_modes())


def with_override(slots: Sequence[Slot], tensors: list[Tensor]) -> Sequence[Slot]:
    """The slots, with one more for the override that is active, if there is one. Dynamo traces this."""
    maker = override_maker()
    return slots if maker is None else [*slots, take(maker, "override", tensors)]


def under_override(
    run: Callable[[Sequence[Slot], list[Tensor]], T], slots: Sequence[Slot], tensors: list[Tensor]
) -> T:
    """Call `run` on the arguments, under the override that the last slot holds."""
    with slots[-1].build(tensors)():
        return run(slots[:-1], tensors[: slots[-1].start])


def override_maker() -> Callable[..., TorchFunctionMode] | None:
    """The callable that makes the innermost active override again, if there is one."""
    modes = [mode for mode in active_modes() if isinstance(mode, ActiveOverride)]
    return modes[-1].maker() if modes else None
