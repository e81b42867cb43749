"""One recorded run of a custom forward and backward."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

#: Iterative and half-precision backwards are only this exact.
TOLERANCE = 0.03


@dataclass
class Sample:
    cls: Any
    args: list[Any]
    options: dict[str, Any]
    wanted: list[bool]
    outputs: list[Any] = field(default_factory=list)
    cotangents: list[Any] | None = None
    gradients: list[Any] | None = None

    def run(self, args: list[Any]) -> list[Any]:
        result = self.cls.apply(
            *[arg.clone() if isinstance(arg, Tensor) else arg for arg in args], **self.options
        )
        return list(result) if isinstance(result, tuple) else [result]


def is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())
