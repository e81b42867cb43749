"""Finite differences that know their own error."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchrules.testing._check.subject import Flat, Tensors

STEPS = (1e-3, 1e-4, 1e-5, 1e-6, 1e-7)


class Estimate(NamedTuple):
    value: Tensor
    #: Infinite where no step gave a finite answer.
    error: Tensor
    #: Where the slopes to the left and to the right differ at the very point.
    kink: Tensor


def exact(value: Tensor) -> Estimate:
    nothing = torch.zeros(value.shape, dtype=torch.float64, device=value.device)
    return Estimate(value, nothing, nothing.bool())


def precision(tensor: Tensor) -> float:
    """The relative rounding error of the values, which may be coarser than their dtype's."""
    single = torch.complex64 if tensor.is_complex() else torch.float32
    was_single = bool((tensor.to(single) == tensor).all())
    return max(torch.finfo(tensor.dtype).eps, torch.finfo(torch.float32).eps if was_single else 0.0)


def differentiate(function: Flat, primals: Tensors, direction: Tensors) -> list[Estimate]:
    """The derivative of each output along `direction`."""

    def at(step: float) -> list[Tensor]:
        return [out.detach() for out in function([x + step * v for x, v in zip(primals, direction)])]

    centre, steps, sides = at(0.0), [], []
    for step in STEPS:
        try:
            ahead, behind = at(step), at(-step)
        except Exception:  # A long step may leave the function's domain.
            if step >= STEPS[-2]:
                continue
            raise
        if all(a.shape == b.shape == c.shape for a, b, c in zip(ahead, behind, centre)):
            steps.append(step)
            sides.append((ahead, behind))
    return [
        _best(middle, [(step, ahead[i], behind[i]) for step, (ahead, behind) in zip(steps, sides)])
        for i, middle in enumerate(centre)
    ]


def _best(centre: Tensor, samples: list[tuple[float, Tensor, Tensor]]) -> Estimate:
    """For each element, the step that agrees best with the next longer one."""
    best = exact(torch.zeros_like(centre))
    if len(samples) < 2 or not centre.numel():
        return best._replace(error=best.error + torch.inf)
    if centre.isfinite().all() and all(torch.equal(side, centre) for _, *sides in samples for side in sides):
        return best  # Flat, whatever the precision.
    size = centre.abs().nan_to_num(0, 0, 0)
    rounding = 4 * precision(samples[-1][1]) * (size + size.mean())
    slopes = [(ahead - behind) / (2 * step) for step, ahead, behind in samples]
    # The slope to the right less the slope to the left. It shrinks with the step, except at a kink.
    gaps = [(ahead - 2 * centre + behind).abs() / step for step, ahead, behind in samples]
    noises = [rounding / step for step, _, _ in samples]

    # A kink that is merely near makes the central slope drift as the step shrinks.
    drift = (slopes[-1] - slopes[-2]).abs()
    kink = (gaps[-1] > 0.9 * gaps[-2]) & (gaps[-1] > 1e3 * (drift + noises[-1]))
    value, error = best.value, best.error + torch.inf
    for i in reversed(range(1, len(samples))):
        near_kink = (gaps[i] - gaps[i - 1] / 5).clamp(min=0) * ~kink
        candidate = 2 * (slopes[i] - slopes[i - 1]).abs() + noises[i] + near_kink
        # A longer step has less noise, but may have jumped over a pole: it must have settled to count.
        settled = candidate <= 0.1 * slopes[i].abs() + 10 * noises[i]
        agrees = (slopes[i] - value).abs() <= error + candidate
        better = (candidate < error) & (error.isinf() | (settled & agrees))
        value, error = torch.where(better, slopes[i], value), torch.where(better, candidate, error)
    return Estimate(value, error, kink)


def weighed(estimates: list[Estimate], weights: Tensors) -> Estimate:
    """The real inner product of the estimates with `weights`."""
    value, error, kink = torch.zeros((), dtype=torch.float64), torch.zeros((), dtype=torch.float64), False
    for estimate, weight in zip(estimates, weights):
        used = weight != 0
        value = value + torch.real(weight.conj() * estimate.value).sum().cpu()
        error = error + (weight.abs() * estimate.error)[used].sum().cpu()
        kink = kink or bool(estimate.kink[used].any())
    return Estimate(value, error, torch.tensor(kink))
