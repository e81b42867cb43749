"""Gradient size over the steps: one small chart a layer, all on the same logarithmic scale."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from decimal import Decimal

from torchrules.diagnostics._model import GradientSizes

#: The drawing area, within the 100 x 40 box of page.html. Zeros and gaps have a row of their own below it.
_LEFT, _RIGHT, _TOP, _BOTTOM = 2.0, 98.0, 3.0, 31.0
_ROW_BELOW = 37


@dataclass
class Chart:
    layer: str
    latest: str
    #: SVG path data.
    curve: str = ""
    zeros: str = ""
    gaps: str = ""


@dataclass
class Charts:
    smallest: str = ""
    largest: str = ""
    passes: tuple[int, int] = (0, 0)
    layers: list[Chart] = field(default_factory=list)
    #: The layers that have nothing to draw.
    lost: list[str] = field(default_factory=list)


def charts(gradients: Sequence[GradientSizes]) -> Charts:
    lost = [layer.layer for layer in gradients if set(layer.sizes) == {None}]
    gradients = [layer for layer in gradients if set(layer.sizes) - {None}]
    if not gradients:
        return Charts(lost=lost)
    exponents = [math.log10(size) for layer in gradients for size in layer.sizes if size] or [0.0]
    low = math.floor(min(exponents))
    high = max(math.ceil(max(exponents)), low + 1)
    first, last = min(layer.passes[0] for layer in gradients), max(layer.passes[-1] for layer in gradients)

    def draw(layer: GradientSizes) -> Chart:
        latest = layer.sizes[-1]
        chart = Chart(layer.layer, "none" if latest is None else f"{latest:.2g}")
        previous = None
        for at, size in zip(layer.passes, layer.sizes):
            x = _LEFT + (_RIGHT - _LEFT) * ((at - first) / (last - first) if last > first else 0.5)
            # A stroke of no length shows as a dot, so a lone sample is visible too.
            if size:
                y = _BOTTOM - (_BOTTOM - _TOP) * (math.log10(size) - low) / (high - low)
                chart.curve += f"{'L' if previous else 'M'}{x:.1f} {y:.1f}h0"
            elif size is None:
                chart.gaps += f"M{x:.1f} {_ROW_BELOW}h0"
            else:
                chart.zeros += f"M{x:.1f} {_ROW_BELOW}h0"
            previous = size
        return chart

    return Charts(_power_of_ten(low), _power_of_ten(high), (first, last), list(map(draw, gradients)), lost)


def _power_of_ten(exponent: int) -> str:
    return f"{Decimal(10) ** exponent:g}"
