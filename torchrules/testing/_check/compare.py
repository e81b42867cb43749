"""Whether numbers agree; and if not, where, and what the mistake looks like."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchrules.testing._check.differences import Estimate
from torchrules.testing._check.verdict import Failure

KINK = "a kink at the test point, where the slopes to the left and right differ. Check at another point."
CONJUGATE = "a missing or extra conjugate. `vjp` conjugates the derivative; `partials` and `jvp` do not."
ZERO = "the derivative is zero, missing or detached."
FLAT = "forward is flat here. If the derivative differs on purpose, declare `surrogate = True`."


class Tolerance(NamedTuple):
    rtol: float
    #: None scales it to the values, so that a rule with tiny derivatives is checked as strictly.
    atol: float | None
    #: The rounding noise of quantities as large as the outputs.
    floor: float

    def around(self, expected: Estimate, typical: float | None = None) -> Tensor:
        """`typical` is the size of the terms, for a sum in which they may cancel."""
        size = expected.value.abs().nan_to_num(0, 0, 0)
        atol = self.atol if self.atol is not None else 1e-2 * self.rtol * float(size.mean()) + self.floor
        return atol + self.rtol * size.clamp(min=typical or 0.0) + expected.error

    def excess(self, expected: Estimate, actual: Tensor, typical: float | None = None) -> Tensor:
        """For each element, its error over the error allowed. More than 1 is a failure."""
        ratio = (actual - expected.value).abs() / self.around(expected, typical)
        same = (actual == expected.value) | (actual.isnan() & expected.value.isnan()) | expected.error.isinf()
        return torch.where(same, 0.0, ratio.nan_to_num(math.inf, math.inf))

    def compare(
        self, expected: Estimate, actual: Tensor, failure: Failure, typical: float | None = None
    ) -> list[Failure]:
        """`failure`, filled in for the worst element; or nothing."""
        if (actual.shape, actual.dtype) != (expected.value.shape, expected.value.dtype):
            got, wanted = (f"{t.dtype} of shape {tuple(t.shape)}" for t in (actual, expected.value))
            failure.cause = f"got {got}, expected {wanted}."
            return [failure]
        excess = self.excess(expected, actual.detach(), typical).flatten()
        if not (excess > 1).any():
            return []
        # A mistake away from every kink says more than one at a kink.
        smooth = excess * ~expected.kink.flatten()
        worst = int((smooth if (smooth > 1).any() else excess).argmax())
        failure.element = index_text(worst, actual.shape) if failure.element == "-" else failure.element
        failure.expected, failure.actual = (
            t.detach().flatten()[worst].item() for t in (expected.value, actual)
        )
        at_kink = bool(expected.kink.flatten()[worst])
        usable = expected.error.isfinite() & ~expected.kink
        failure.cause = KINK if at_kink else likely_cause(expected.value[usable], actual.detach()[usable])
        return [failure]


def index_text(flat_index: int, shape: Sequence[int]) -> str:
    index = torch.unravel_index(torch.tensor(flat_index), tuple(shape)) if shape else ()
    return "[" + ", ".join(str(int(i)) for i in index) + "]"


def alike(expected: Tensor, actual: Tensor) -> bool:
    """Loosely, and not merely because both are zero."""
    return expected.shape == actual.shape and bool((actual - expected).norm() < 1e-3 * expected.norm())


def likely_cause(expected: Tensor, actual: Tensor) -> str:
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
    if expected.numel() > 1 and (actual - factor * expected).norm() < 1e-2 * (actual - expected).norm():
        return f"a constant factor: it is {float(factor):.4g} times what it should be."
    return ""
