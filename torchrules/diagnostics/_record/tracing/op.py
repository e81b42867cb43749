"""One op, as it was about to run."""

from dataclasses import dataclass
from types import FrameType

from torchrules.diagnostics._record.facts import Reading, Value
from torchrules.diagnostics._record.tracing.operands import Operands


@dataclass(slots=True)
class Op:
    name: str
    operands: Operands
    #: For each tensor operand, its value; `None` for plain data.
    sources: list[Value | None]
    caller: FrameType
    #: The number of the first graph node that it may make.
    first_node: int
    #: The sizes of its operands; `None` if it is not worth measuring at all.
    readings: tuple[Reading, ...] | None = None

    @property
    def parents(self) -> tuple[Value, ...]:
        return tuple(filter(None, self.sources))
