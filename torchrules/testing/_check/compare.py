"""Compares numbers, and where they differ names the worst element and the likely mistake."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchrules._differences import DOUBLE, Estimate, Tensors, finite_size
from torchrules.testing._check.verdict import UNSAID, Failure

KINK = "a kink at the test point, where the slopes to the left and right differ. Check at another point."
CONJUGATE = "a missing or extra conjugate. `vjp` conjugates the derivative; `partials` and `jvp` do not."
ZERO = "the derivative is zero, missing or detached."
FLAT = "forward is flat here. If the derivative differs on purpose, declare `surrogate = True`."

_RTOL_IN_DOUBLE = 1e-4
#: The relative tolerance in a narrower dtype, as a multiple of the square root of its precision.
_RTOL_IN_ROOT_EPS = 10
#: The rounding noise of a whole computation, as a multiple of the precision.
_NOISE_IN_EPS = 1e4
#: Without an `atol`, values this much smaller than the mean are compared absolutely.
_SMALL = 1e-2
#: The relative error within which a guess at the mistake counts as right.
_ALIKE = 1e-3
#: How much of the error may remain once a constant factor is taken out.
_UNEXPLAINED = 1e-2


class Tolerance(NamedTuple):
    rtol: float
    #: `None` scales the absolute tolerance to the values, so that a rule with tiny derivatives is checked as strictly.
    atol: float | None
    #: The rounding noise of quantities as large as the outputs.
    floor: float

    @staticmethod
    def for_values(
        outputs: Tensors, inputs: Tensors, rounding: float, rtol: float | None, atol: float | None
    ) -> "Tolerance":
        """The strictest tolerance that the tensors' dtypes, and the `rounding` inside the function, allow."""
        eps = max(rounding, *(torch.finfo(tensor.dtype).eps for tensor in (*outputs, *inputs)))
        if rtol is None:
            rtol = _RTOL_IN_DOUBLE if eps < DOUBLE else _RTOL_IN_ROOT_EPS * eps**0.5
        size = max((float(finite_size(out).mean()) for out in outputs if out.numel()), default=0)
        return Tolerance(rtol, atol, floor=min(_NOISE_IN_EPS * eps, eps**0.5) * size)

    def _allowed(self, expected: Estimate, typical: float | None = None) -> Tensor:
        """The error allowed for each element. `typical` is the size of the terms of a sum that may cancel."""
        size = finite_size(expected.value)
        atol = self.atol if self.atol is not None else _SMALL * self.rtol * float(size.mean()) + self.floor
        return atol + self.rtol * size.clamp(min=typical or 0.0) + expected.error

    def _excess(self, expected: Estimate, actual: Tensor, typical: float | None = None) -> Tensor:
        """For each element, its error over the error allowed. More than 1 is a failure."""
        ratio = (actual - expected.value).abs() / self._allowed(expected, typical)
        same = (actual == expected.value) | (actual.isnan() & expected.value.isnan()) | expected.error.isinf()
        return torch.where(same, 0.0, ratio.nan_to_num(math.inf, math.inf))

    def compare(
        self, expected: Estimate, actual: Tensor, failure: Failure, typical: float | None = None
    ) -> list[Failure]:
        """Nothing if the values agree; otherwise `failure`, filled in for the worst element."""
        if (actual.shape, actual.dtype) != (expected.value.shape, expected.value.dtype):
            got, wanted = (f"{t.dtype} of shape {tuple(t.shape)}" for t in (actual, expected.value))
            failure.cause = f"got {got}, expected {wanted}."
            return [failure]
        excess = self._excess(expected, actual.detach(), typical).flatten()
        if not (excess > 1).any():
            return []
        # A mistake away from every kink says more than one at a kink.
        smooth = excess * ~expected.kink.flatten()
        worst = int((smooth if (smooth > 1).any() else excess).argmax())
        if failure.element == UNSAID:
            failure.element = index_text(worst, actual.shape)
        failure.expected = expected.value.detach().flatten()[worst].item()
        failure.actual = actual.detach().flatten()[worst].item()
        at_kink = bool(expected.kink.flatten()[worst])
        usable = expected.error.isfinite() & ~expected.kink
        failure.cause = KINK if at_kink else _likely_cause(expected.value[usable], actual.detach()[usable])
        return [failure]


def index_text(flat_index: int, shape: Sequence[int]) -> str:
    index = torch.unravel_index(torch.tensor(flat_index), tuple(shape)) if shape else ()
    return "[" + ", ".join(str(int(i)) for i in index) + "]"


def alike(expected: Tensor, actual: Tensor) -> bool:
    """Whether two tensors agree loosely, and not merely because both are zero."""
    return expected.shape == actual.shape and bool((actual - expected).norm() < _ALIKE * expected.norm())


def _likely_cause(expected: Tensor, actual: Tensor) -> str:
    if not actual.isfinite().all():
        return "the derivative is not finite, though the slope is."
    if not actual.any():
        return ZERO
    if not expected.any():
        return ""
    if alike(expected, -actual):
        return "the sign is wrong."
    if expected.is_complex() and alike(expected, actual.conj()):
        return CONJUGATE
    factor = torch.real(expected.conj() * actual).sum() / expected.abs().square().sum()
    if (
        expected.numel() > 1
        and (actual - factor * expected).norm() < _UNEXPLAINED * (actual - expected).norm()
    ):
        return f"a constant factor: it is {float(factor):.4g} times what it should be."
    return ""
