"""Tells a backward that differs from its forward's derivative on purpose from one that is wrong."""

import torch
from torch import Tensor

from torchrules.diagnostics._record.rules.sample import TOLERANCE, Sample, is_float
from torchrules.diagnostics._record.sites import code_of

_ROUNDING = frozenset({"round", "round_", "floor", "floor_", "ceil", "ceil_", "trunc", "rint"})


def why_surrogate(sample: Sample, position: int, gradient: Tensor, measured: float) -> str | None:
    point = sample.args[position]
    if getattr(sample.cls, "surrogate", False) is True:
        return "it is declared a surrogate"
    if measured == 0:
        return "its forward is flat"
    code = code_of(sample.cls.forward)
    if code is not None and not _ROUNDING.isdisjoint(code.co_names):
        return "its forward rounds"
    for output, cotangent in zip(sample.outputs, sample.cotangents or []):
        if not is_float(output) or output.shape != point.shape or cotangent is None:
            continue
        if torch.equal(output.to(point.dtype), point):
            return "its forward is the identity"
        if _passes_through(point, output, cotangent, gradient):
            return "its backward passes the gradient through"
        if _quantises(point, output):
            return "its forward quantises"
        if _differs_only_where_flat(sample, position, gradient, cotangent):
            return "it is right wherever its forward has a slope"
    return None


def _passes_through(point: Tensor, output: Tensor, cotangent: Tensor, gradient: Tensor) -> bool:
    # A mask that blocks just the elements which forward lets through is the wrong way round.
    unchanged = (output == point) & (point != 0) & (cotangent != 0)
    inverted = int(unchanged.sum()) > 2 and not bool(gradient[unchanged].any())
    return bool(((gradient == cotangent) | (gradient == 0)).all()) and bool(gradient.any()) and not inverted


def _quantises(point: Tensor, output: Tensor) -> bool:
    levels = output[output != 0].abs()
    has_few_levels = 2 * levels.unique().numel() <= min(levels.numel(), point.abs().unique().numel())
    return has_few_levels and _steps_somewhere(output)


def _differs_only_where_flat(sample: Sample, position: int, gradient: Tensor, cotangent: Tensor) -> bool:
    point, step = sample.args[position], 1e-3
    with torch.no_grad():
        ahead, behind = (
            sample.run([*sample.args[:position], point + shift, *sample.args[position + 1 :]])[0]
            for shift in (step, -step)
        )
    if ahead.shape != point.shape:
        return False
    slope = (ahead - behind) / (2 * step)
    agrees = torch.isclose(gradient, slope * cotangent, rtol=TOLERANCE, atol=0)
    sloped = slope != 0
    return bool((~sloped & (gradient != 0)).any()) and float(agrees[sloped].float().mean()) > 0.9


def _steps_somewhere(output: Tensor) -> bool:
    """Most values repeat, and not only at the two ends, as under a clamp."""
    _, counts = output.real.unique(return_counts=True)
    return counts.numel() <= 3 or float((counts > 1).float().mean()) > 0.4
