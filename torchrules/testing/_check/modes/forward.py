"""The forward modes, against finite differences or else against `backward`."""

from collections.abc import Callable

import torch
from torch import Tensor, func
from torch.autograd import forward_ad

from torchrules._differences import Flat, Tensors, exact
from torchrules.testing._check.flat import dot, func_push, stacked
from torchrules.testing._check.modes.agreement import same
from torchrules.testing._check.point import Point
from torchrules.testing._check.verdict import ALONG_DIRECTION, Failure

Push = Callable[[Flat, Tensors, Tensors], list[Tensor]]


def check_forward_ad(point: Point) -> list[Failure]:
    return _check(point, _dual_push)


def check_jvp(point: Point) -> list[Failure]:
    return _check(point, func_push)


def check_jacfwd(point: Point) -> list[Failure]:
    return _check(point, _batched_push)


def _check(point: Point, push: Push) -> list[Failure]:
    """Along each input alone, and then along all together."""
    compare = _against_differences if point.by_differences else _against_backward
    moves = enumerate(zip(point.primals, point.direction))
    parts = [push(point.of_one_input(index), [x], [v]) for index, (x, v) in moves]
    failures = [failure for index, part in enumerate(parts) for failure in compare(point, index, part)]
    if failures or len(parts) == 1:
        return failures
    total = [stack.sum(0) for stack in stacked(parts)]
    together = push(point.subject, point.primals, point.direction)
    return same(point, total, together, ["all"] * len(total), "each input alone")


def _against_differences(point: Point, index: int, tangents: Tensors) -> list[Failure]:
    failures = []
    for slope, tangent in zip(point.slopes(index), tangents):
        failure = Failure(against="finite differences", subject=point.paths[index])
        failures += point.tolerance.compare(slope, tangent, failure)
        failure.element = f"out{failure.element}"
    return failures


def _against_backward(point: Point, index: int, tangents: Tensors) -> list[Failure]:
    """A jvp and a vjp are each other's transposes."""
    gradient, direction = point.gradients[index], point.direction[index]
    expected, typical = exact(dot([gradient], [direction])), float((gradient * direction).norm())
    failure = Failure(against="backward", subject=point.paths[index], element=ALONG_DIRECTION)
    return point.tolerance.compare(expected, dot(tangents, point.cotangents), failure, typical)


def _dual_push(function: Flat, primals: Tensors, direction: Tensors) -> list[Tensor]:
    with forward_ad.dual_level():
        outputs = function([forward_ad.make_dual(x, v) for x, v in zip(primals, direction)])
        pairs = [forward_ad.unpack_dual(out) for out in outputs]
    return [torch.zeros_like(out) if tangent is None else tangent for out, tangent in pairs]


def _batched_push(function: Flat, primals: Tensors, direction: Tensors) -> list[Tensor]:
    batch = [torch.stack([-2 * v, v]) for v in direction]
    return [t[1] for t in func.vmap(lambda v: func_push(function, primals, v), randomness="same")(batch)]
