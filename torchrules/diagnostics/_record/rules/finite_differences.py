"""Compares one recorded run of a backward with finite differences of its forward."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchrules.diagnostics._record.facts import Comparison
from torchrules.diagnostics._record.rules.sample import TOLERANCE, Sample, is_float
from torchrules.diagnostics._record.rules.surrogates import why_surrogate

#: Two step sizes must agree, or the point is at a kink or a jump. For double precision, then for single.
_STEPS = {True: (1e-6, 1e-7), False: (1e-2, 3e-3)}
_DIRECTIONS = 3
#: Cotangents this much smaller are not clipped. A power of two scales them exactly.
_FAINT = 2.0**-20


def compare(sample: Sample, *, second_order: bool) -> list[Comparison] | None:
    """The disagreements, or `None` if the forward cannot be run again to the same result."""
    generator = torch.Generator().manual_seed(0)
    for double in (True, False):
        args = [_widen(arg) if double else arg for arg in sample.args]
        try:
            with torch.no_grad():
                first, again = sample.run(args), sample.run(args)
            if not _close(first, again, 1e-9) or not _close(first, sample.outputs, 2e-2):
                continue
            precise = double and all(_is_double(output) for output in first if is_float(output))
            if sample.cotangents is None:
                sample.cotangents = [
                    _random_like(o, generator) if is_float(o) else None for o in sample.outputs
                ]
                sample.gradients = _gradients(sample, sample.args, create_graph=False)[1]
            found = _first_order(sample, args, _STEPS[precise], generator)
            if second_order and not found:
                found = _second_order(sample, args, _STEPS[precise], generator)
        except Exception:  # The user's code may refuse another dtype or a nudged input, in any way.
            continue
        return found
    return None


def _first_order(
    sample: Sample, args: list[Any], steps: tuple[float, float], generator: Any
) -> list[Comparison]:
    def objective(moved: list[Any]) -> float:
        with torch.no_grad():
            return _dot(sample.run(moved), sample.cotangents or [])

    found = []
    for position, gradient in enumerate((sample.gradients or [])[: len(args)]):
        if sample.wanted[position] and isinstance(gradient, Tensor):
            gradient = gradient.to_dense().sum_to_size(args[position].shape)
            pair = _disagreement(objective, args, position, gradient, steps, generator)
            if pair is None:
                continue
            comparison = Comparison(1, position, *pair, why_surrogate(sample, position, gradient, pair[1]))
            found.append(comparison)
            if comparison.surrogate:
                continue
            again, faint = (_gradient_at_scale(sample, position, scale) for scale in (1, _FAINT))
            if again is None or faint is None:
                continue
            comparison.stateful = not _close([again], [gradient], TOLERANCE)
            if not comparison.stateful and not _close([faint], [gradient], TOLERANCE):
                pair = _disagreement(objective, args, position, faint, steps, generator)
                if pair is None or why_surrogate(sample, position, faint, pair[1]):
                    comparison.surrogate = "it clips large gradients"
    # A quantiser's scale is differentiated by the same convention as its input.
    reason = next((each.surrogate for each in found if each.surrogate), None)
    for each in found:
        each.surrogate = each.surrogate or reason
    return found


def _gradient_at_scale(sample: Sample, position: int, scale: float) -> Tensor | None:
    """The backward run again on scaled cotangents, with its result scaled back."""
    scaled = [each * scale if is_float(each) else each for each in sample.cotangents or []]
    try:
        _, gradients = _gradients(replace(sample, cotangents=scaled), sample.args, create_graph=False)
    except Exception:  # The disagreement stands, whatever the user's code does the second time.
        return None
    return None if gradients[position] is None else gradients[position].to_dense() / scale


def _second_order(
    sample: Sample, args: list[Any], steps: tuple[float, float], generator: Any
) -> list[Comparison]:
    inputs, gradients = _gradients(sample, args, create_graph=True)
    weights = [None if each is None else _random_like(each, generator) for each in gradients]
    total = sum(
        (each * weight.conj()).real.sum() for each, weight in zip(gradients, weights) if weight is not None
    )

    def objective(moved: list[Any]) -> float:
        return _dot(_gradients(sample, moved, create_graph=False)[1], weights)

    found = []
    for position, wanted in enumerate(sample.wanted):
        if wanted:
            claimed = None
            if isinstance(total, Tensor) and total.requires_grad:
                (claimed,) = torch.autograd.grad(
                    total, inputs[position], retain_graph=True, allow_unused=True
                )
            claimed = torch.zeros_like(args[position]) if claimed is None else claimed
            pair = _disagreement(objective, args, position, claimed, steps, generator)
            if pair is not None:
                found.append(Comparison(2, position, *pair))
    return found


def _gradients(sample: Sample, args: list[Any], *, create_graph: bool) -> tuple[list[Any], list[Any]]:
    inputs = [arg.detach().requires_grad_() if wanted else arg for arg, wanted in zip(args, sample.wanted)]
    with torch.enable_grad():
        pairs = zip(sample.run(inputs), sample.cotangents or [])
        live = [
            (out, g.to(out.dtype).clone())
            for out, g in pairs
            if is_float(out) and out.requires_grad and g is not None
        ]
        asked = [each for each, wanted in zip(inputs, sample.wanted) if wanted]
        outputs, cotangents = zip(*live)
        results = iter(
            torch.autograd.grad(outputs, asked, cotangents, create_graph=create_graph, allow_unused=True)
        )
    return inputs, [next(results) if wanted else None for wanted in sample.wanted]


def _disagreement(
    objective: Callable[[list[Any]], float],
    args: list[Any],
    position: int,
    gradient: Tensor,
    steps: tuple[float, float],
    generator: Any,
) -> tuple[float, float] | None:
    """The claimed and measured slopes along a random direction, if they differ along most that are smooth."""
    point = args[position]
    scale = float(point.abs().mean()) or 1.0
    typical = float(torch.linalg.vector_norm(_widen(gradient)))
    centre = objective(args)
    noise = abs(centre) * (1e-13 if steps[0] < 1e-4 else 1e-6) / (steps[1] * scale)
    symmetric = point.dim() > 1 and point.shape[-1] == point.shape[-2] > 1 and torch.allclose(point, point.mH)
    wrong = []
    for _ in range(_DIRECTIONS):
        direction = _random_like(point, generator)
        if symmetric:  # Cholesky and its kin read one triangle, and are defined only on such matrices.
            direction = (direction + direction.mH) / 2
        slopes = []
        for step in steps:
            ahead, behind = (
                objective([*args[:position], point + sign * step * scale * direction, *args[position + 1 :]])
                for sign in (1, -1)
            )
            slopes += [(ahead - centre) / (step * scale), (centre - behind) / (step * scale)]
        claimed, measured = _dot([gradient], [direction]), (slopes[2] + slopes[3]) / 2
        spread = max(slopes) - min(slopes)
        if abs(claimed - measured) > TOLERANCE * max(abs(measured), typical) + 3 * spread + noise + 1e-12:
            wrong.append((claimed, measured))
    return wrong[0] if 2 * len(wrong) > _DIRECTIONS else None


def _dot(left: list[Any], right: list[Any]) -> float:
    pairs = [(a, b) for a, b in zip(left, right) if is_float(a) and is_float(b)]
    return sum(float((_widen(a.detach()) * _widen(b).conj()).real.sum()) for a, b in pairs)


def _close(left: list[Any], right: list[Any], tolerance: float) -> bool:
    pairs = [(_widen(a), _widen(b)) for a, b in zip(left, right) if is_float(a)]
    return all(float((a - b).abs().sum()) <= tolerance * float(b.abs().sum()) for a, b in pairs)


def _random_like(tensor: Tensor, generator: Any) -> Tensor:
    return torch.randn(tensor.shape, dtype=tensor.dtype, generator=generator, device="cpu").to(tensor.device)


def _is_double(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.float64, torch.complex128)


def _widen(value: Any) -> Any:
    return value.to(torch.complex128 if value.is_complex() else torch.float64) if is_float(value) else value
