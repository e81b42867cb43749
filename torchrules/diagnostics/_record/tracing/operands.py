"""An op as it is about to run: its operands, and the tensors that it writes to."""

from dataclasses import dataclass
from types import FrameType
from typing import Any

from torch import Tensor

from torchrules.diagnostics._record.facts import Foreign, Measurement, Value
from torchrules.diagnostics._record.op_kinds import IN_PLACE_OPERATORS

#: A longer list that starts with a number is not searched for tensors.
_MOST_ITEMS = 4096
_NO_VALUES = frozenset({int, bool, str, type(None)})


class Operands:
    """The tensors among some arguments, and whether anything else there could carry values."""

    __slots__ = ("foreign", "tensors")

    def __init__(self, arguments: Any) -> None:
        self.tensors: list[Tensor] = []
        self.foreign: Foreign = None
        self._add(arguments, 0)

    def _add(self, items: Any, depth: int) -> None:
        for item in items:
            if isinstance(item, Tensor):
                self.tensors.append(item)
            elif type(item) in _NO_VALUES:
                continue
            elif isinstance(item, float):
                if item and (depth or not self.foreign):
                    self.foreign = "data" if depth else "number"
            elif isinstance(item, (list, tuple, dict)):
                if depth < 4:
                    nested = list(item.values()) if isinstance(item, dict) else item
                    plain = len(nested) > _MOST_ITEMS and not isinstance(nested[0], Tensor)
                    self._add(nested[:1] if plain else nested, depth + 1)
            elif type(item).__module__ == "numpy":
                self.foreign = "data" if getattr(item, "ndim", 0) else self.foreign or "number"


@dataclass(slots=True)
class TracedOp:
    """One op that the tracer has heard, with the values of its operands."""

    name: str
    operands: Operands
    #: For each tensor operand, its value; `None` for plain data.
    sources: list[Value | None]
    caller: FrameType
    #: The number of the first graph node that it may make.
    first_node: int
    #: The sizes of its operands; `None` if it is not worth measuring at all.
    readings: tuple[Measurement, ...] | None = None
    in_place: bool = False

    @property
    def parents(self) -> tuple[Value, ...]:
        return tuple(filter(None, self.sources))


def is_scalar(tensor: Tensor) -> bool:
    return not tensor.is_nested and tensor.numel() == 1


def written_by(name: str, args: tuple[Any, ...], target: Tensor | None) -> list[Tensor]:
    """Every tensor that an op with this target changes in place."""
    if name.startswith("_foreach_") and name.endswith("_"):
        return list(args[0])
    return [] if target is None else [target]


def target_of(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """The tensor that an op writes to, if it works in place or is given `out`."""
    by_name = name in IN_PLACE_OPERATORS or name[-1] == "=" or (name[-1] == "_" and name[-2] != "_")
    target = kwargs.get("out", args[0] if args and (by_name or kwargs.get("inplace")) else None)
    return target if isinstance(target, Tensor) else None
