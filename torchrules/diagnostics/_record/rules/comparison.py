"""Compares one recorded run of a backward with finite differences of its forward."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torchrules._differences import DOUBLE, Tensors, differentiate, precision
from torchrules.diagnostics._record.facts import Comparison

#: An iterative backward is only this exact.
_TOLERANCE = 0.03
#: In a narrow dtype a mask may flip, which costs this many times the square root of the precision.
_ROOT_EPS = 5
#: Outputs are summed in this many groups before they are differenced, which bounds the memory.
_GROUPS = 256
#: Cotangents this much smaller are not clipped. A power of two scales them exactly.
_FAINT = 2.0**-20
#: Outside double precision, steps are this much longer.
_LONGER = 100

Function = Callable[[Tensor], list[Any]]


@dataclass
class Sample:
    """One recorded run of a custom forward and backward."""

    cls: Any
    args: list[Any]
    options: dict[str, Any]
    wanted: list[bool]
    outputs: list[Any] = field(default_factory=list)
    cotangents: list[Any] = field(default_factory=list)
    gradients: list[Any] = field(default_factory=list)
    #: Whether every gradient could be compared.
    is_whole: bool = True

    def run(self, args: list[Any]) -> list[Any]:
        copies = [arg.clone() if isinstance(arg, Tensor) else arg for arg in args]
        result = self.cls.apply(*copies, **self.options)
        return list(result) if isinstance(result, tuple) else [result]

    def pull(self, args: list[Any], scale: float = 1, *, create_graph: bool = False) -> list[Any]:
        """Run forward and backward again, with the cotangents scaled and the gradients scaled back."""
        inputs = [
            a.detach().requires_grad_() if w and not a.requires_grad else a for a, w in zip(args, self.wanted)
        ]
        with torch.enable_grad():
            pairs = [
                (o, g) for o, g in zip(self.run(inputs), self.cotangents) if _is_float(g) and o.requires_grad
            ]
            outputs, cotangents = zip(*((out, scale * g.to(out.dtype)) for out, g in pairs))
            asked = [each for each, wanted in zip(inputs, self.wanted) if wanted]
            found = torch.autograd.grad(
                outputs, asked, cotangents, create_graph=create_graph, allow_unused=True
            )
            results = (None if each is None else each.to_dense() / scale for each in found)
            return [next(results) if wanted else None for wanted in self.wanted]


class _Unsettled(Exception):
    """Finite differences give no usable answer at this point."""


def compare(sample: Sample, *, second_order: bool) -> list[Comparison] | None:
    """The disagreements, or `None` if the forward cannot be differenced at this sample."""
    generator = torch.Generator().manual_seed(0)
    eps = max(torch.finfo(each.dtype).eps for each in (*sample.args, *sample.outputs) if _is_float(each))
    tolerance = max(_TOLERANCE, _ROOT_EPS * math.sqrt(eps))
    for args in (list(map(_widen, sample.args)), sample.args):
        try:
            first, again = sample.run(args), sample.run(args)
            if not _close(first, again, 1e-9) or not _close(first, sample.outputs, tolerance):
                continue
            if not sample.cotangents:
                sample.cotangents = [
                    _draw(out, generator) if _is_float(out) else None for out in sample.outputs
                ]
                sample.gradients = sample.pull(sample.args)
            positions = [at for at, wanted in enumerate(sample.wanted) if wanted and args[at].numel()]
            trials = [_Trial(sample, args, at, generator) for at in positions]
            found = [each for trial in trials if (each := trial.first_order(tolerance))]
            if second_order and not found:
                found = [each for trial in trials if (each := trial.second_order())]
        except Exception:  # The user's code may refuse another dtype or a nudged input, in any way.
            continue
        # A quantiser's scale is differentiated by the same convention as its input.
        for each in found:
            each.surrogate = any(other.surrogate for other in found)
        return found if found or sample.is_whole else None
    return None


class _Trial:
    """A sample as a function of one argument."""

    def __init__(self, sample: Sample, args: list[Any], position: int, generator: torch.Generator) -> None:
        self._sample, self._args, self._position, self._generator = sample, args, position, generator
        self._point: Tensor = args[position]
        self._scale = float(self._point.abs().mean()) or 1.0
        nudged = self._forward(self._point + 1e-9 * self._direction())
        self._eps = max(
            precision(each) for each in (self._point + 1e-9 * self._direction(), *filter(_is_float, nudged))
        )

    def first_order(self, tolerance: float) -> Comparison | None:
        sample, at = self._sample, self._position
        recorded = sample.gradients[at] if at < len(sample.gradients) else None
        if not isinstance(recorded, Tensor):
            return None
        gradient = recorded = recorded.to_dense().sum_to_size(self._point.shape)
        slopes = self._disagreement(self._forward, sample.cotangents, gradient, tolerance)
        if slopes is None and tolerance > _TOLERANCE and self._eps < DOUBLE:
            gradient = sample.pull(self._args)[at]  # The formula can still be held to the usual standard.
            slopes = self._disagreement(self._forward, sample.cotangents, gradient)
        if slopes is None:
            return None
        here, far = (self._flattened(each) for each in (self._point, self._point + 100 * self._direction()))
        if torch.equal(here, far):  # Forward reads it by another way, as an adjoint does a module's weights.
            sample.is_whole = False
            return None
        found = Comparison(1, at, *slopes, self._needs_a_surrogate(gradient))
        if not found.surrogate:
            with contextlib.suppress(Exception):  # The disagreement stands, whatever a second run does.
                again, faint = (sample.pull(sample.args, scale)[at] for scale in (1, _FAINT))
                found.stateful = not _close([again], [recorded], tolerance)
                is_clipped = not found.stateful and not _close([faint], [again], _TOLERANCE)
                found.surrogate = is_clipped and (self._agrees(faint) or self._needs_a_surrogate(faint))
        return found

    def second_order(self) -> Comparison | None:
        point = self._point.detach().requires_grad_()
        with torch.enable_grad():
            gradients = self._sample.pull(self._with(point), create_graph=True)
            weights = [None if each is None else _draw(each, self._generator) for each in gradients]
            live = [(each, w) for each, w in zip(gradients, weights) if w is not None and each.requires_grad]
            outputs, seeds = zip(*live) if live else ([point], [torch.zeros_like(point)])
            (claimed,) = torch.autograd.grad(outputs, point, seeds, materialize_grads=True)
        slopes = self._disagreement(lambda moved: self._sample.pull(self._with(moved)), weights, claimed)
        return slopes and Comparison(2, self._position, *slopes)

    def _needs_a_surrogate(self, gradient: Tensor) -> bool:
        """Whether forward is flat, wholly or just where the gradient differs, or is the identity, or jumps."""
        point = self._point
        here, near = (self._forward(each) for each in (point, point + 1e-4 * self._direction()))
        pairs = [(a, b) for a, b in zip(here, near) if _is_float(a)]
        if all(torch.equal(*pair) for pair in pairs):
            return True
        for out, moved in (pair for pair in pairs if pair[0].numel() == point.numel()):
            if torch.equal(out.reshape(point.shape).to(point.dtype), point):
                return True
            sloped = (out != moved).reshape(point.shape)
            if not sloped.all() and self._agrees(gradient, sloped):
                return True
        return any(map(self._jumps, (0.5, -1, 2)))

    def _jumps(self, reach: float) -> bool:
        """Whether forward is discontinuous nearby: halving a step then never halves the change."""
        ends = [self._point, self._point + reach * self._direction()]
        values, gaps = list(map(self._flattened, ends)), []
        for _ in range(40 if self._eps < DOUBLE else 18):
            middle = (ends[0] + ends[1]) / 2
            value = self._flattened(middle)
            left, right = (float((value - end).abs().max()) for end in values)
            ends[left >= right], values[left >= right] = middle, value
            gaps.append(max(left, right))
        return gaps[-5] / 2 < gaps[-1] < 2 * gaps[-5] and gaps[-1] > 100 * self._eps * float(
            value.abs().max()
        )

    def _agrees(self, gradient: Tensor, where: Tensor | None = None) -> bool:
        return not self._disagreement(self._forward, self._sample.cotangents, gradient, where=where)

    def _disagreement(
        self,
        function: Function,
        weights: list[Any],
        gradient: Tensor,
        tolerance: float = _TOLERANCE,
        where: Tensor | None = None,
    ) -> tuple[float, float] | None:
        """The claimed and measured slopes along a random direction, if they differ along two of three."""

        def grouped(moved: Tensors) -> list[Tensor]:
            pairs = [(a, b) for a, b in zip(function(moved[0]), weights) if _is_float(a) and _is_float(b)]
            terms = torch.cat([(_widen(a.detach()) * b.conj()).real.flatten() for a, b in pairs])
            return [torch.nn.functional.pad(terms, (0, -len(terms) % _GROUPS)).view(-1, _GROUPS).sum(0)]

        size = sum(each.numel() for each in weights if _is_float(each))
        eps, length = self._eps * math.sqrt(1 + size / _GROUPS), 1 if self._eps < DOUBLE else _LONGER
        right, wrong = 0, []
        for _ in range(3):
            direction = self._direction() if where is None else self._direction() * where
            (slope,) = differentiate(grouped, [self._point], [length * direction], eps)
            products = (_widen(gradient) * direction.conj()).real
            claimed, measured = float(products.sum()), float(slope.value.sum()) / length
            typical = max(float(products.norm()), float(slope.value.norm()) / length, abs(measured))
            error = 2 * float(slope.error.norm()) / length
            if abs(claimed - measured) <= tolerance * typical + error + 1e-12:
                right += error <= 10 * tolerance * typical + 1e-6
            elif not slope.kink.any() and math.isfinite(claimed - measured):
                wrong.append((claimed, measured))
            if right == 2 or len(wrong) == 2:
                return None if right == 2 else wrong[0]
        if not right:
            raise _Unsettled
        return None

    def _direction(self) -> Tensor:
        point = self._point
        direction = self._scale * _draw(point, self._generator)
        if point.dim() > 1 and point.shape[-1] == point.shape[-2] > 1 and torch.allclose(point, point.mH):
            # Cholesky and its kin read one triangle, and are defined only on such matrices.
            return (direction + direction.mH) / 2
        return direction * (point != 0) if point.any() else direction  # Exact zeros are where kinks are.

    def _with(self, point: Tensor) -> list[Any]:
        return [*self._args[: self._position], point, *self._args[self._position + 1 :]]

    def _forward(self, point: Tensor) -> list[Any]:
        return self._sample.run(self._with(point))

    def _flattened(self, point: Tensor) -> Tensor:
        try:
            return torch.cat([out.flatten() for out in self._forward(point) if _is_float(out)])
        except Exception:  # It has left the domain, which is no jump.
            return point.new_full((1,), math.nan)


def _close(left: list[Any], right: list[Any], tolerance: float) -> bool:
    pairs = ((_widen(a), _widen(b)) for a, b in zip(left, right) if _is_float(a))
    return all(float((a - b).abs().sum()) <= tolerance * float(b.abs().sum()) for a, b in pairs)


def _draw(like: Tensor, generator: torch.Generator) -> Tensor:
    return torch.randn(like.shape, dtype=like.dtype, generator=generator, device="cpu").to(like.device)


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def _widen(value: Any) -> Any:
    return value.to(torch.complex128 if value.is_complex() else torch.float64) if _is_float(value) else value
