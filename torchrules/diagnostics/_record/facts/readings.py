"""What was measured."""

from dataclasses import dataclass
from enum import IntEnum


class Health(IntEnum):
    FINITE = 0
    INFINITE = 1
    NAN = 2


@dataclass(eq=False, slots=True)
class Reading:
    """The largest absolute value in a tensor, filled in when the backward pass is over."""

    size: float | None = None

    @property
    def health(self) -> Health:
        if self.size is None or self.size < float("inf"):
            return Health.FINITE
        return Health.INFINITE if self.size == float("inf") else Health.NAN


@dataclass(eq=False)
class Comparison:
    """One real run of a backward, against finite differences."""

    order: int
    argument: int
    claimed: float
    measured: float
    #: The forward is flat, jumps or is the identity, or the backward is right but for clipping.
    surrogate: bool = False
    #: Run alone on the same inputs, the backward gives another result than it did in the script.
    stateful: bool = False
