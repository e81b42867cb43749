"""Checks the gradient from `backward` against finite differences, or against the reference."""

import torch
from torch import Tensor

from torchrules._differences import Estimate, differentiate, exact, finite_size, weighed
from torchrules.testing._check.compare import CONJUGATE, FLAT, KINK, alike, index_text
from torchrules.testing._check.flat import dot, pull
from torchrules.testing._check.point import Point
from torchrules.testing._check.verdict import ALONG_DIRECTION, Failure

_IGNORED = "`grad` is ignored: the gradient is the same for any cotangent. Multiply by it."
_UNSETTLED = (
    "finite differences do not settle here: forward is not finite, jumps or is noisy. "
    "Check at another point, or pass reference=."
)
#: How many elements are differenced one by one, to show the worst.
_SAMPLES = 12
#: A slope is of no use if its error is more than this fraction of its size,
_USABLE_ERROR = 0.1
#: unless it is zero to within this error.
_ZERO_ERROR = 1e-2


def check_gradient(point: Point) -> list[Failure]:
    failures: list[Failure] = []
    for index, path in enumerate(point.paths):
        if not point.primals[index].numel():
            continue
        if point.reference is not None:
            failures += _against_reference(point, index)
        elif point.by_differences:
            failures += _against_differences(point, index)
        elif not point.gradients[index].isfinite().all():
            failures.append(Failure("the gradient is not finite.", mode="backward", subject=path))
        elif _ignores_cotangent(point, index):
            if point.subject.is_declared_surrogate:
                point.notes.append(f"the gradient for `{path}` ignores `grad`, which a surrogate may mean to")
            else:
                failures.append(Failure(_IGNORED, mode="backward", subject=path))
    return failures


def looks_like_a_surrogate(point: Point) -> bool:
    """Whether a Function, which cannot declare it, is a surrogate: flat in its first input, or the identity."""
    slopes = differentiate(point.subject, point.primals, point.only(0))
    is_flat = not any(slope.value.any() for slope in slopes) and bool(point.gradients[0].any())
    is_identity = len(slopes) == 1 and torch.equal(point.outputs[0], point.primals[0])
    return is_flat or (is_identity and alike(point.direction[0], slopes[0].value))


def _against_reference(point: Point, index: int) -> list[Failure]:
    assert point.reference is not None
    outputs, expected = pull(point.reference, point.primals, point.cotangents)
    failure = Failure(mode="backward", against="the reference", subject=point.paths[index])
    failures = point.tolerance.compare(exact(expected[index]), point.gradients[index], failure)
    if failures:
        every = torch.arange(expected[index].numel())
        failure.cause = _deeper_cause(point, index, every, expected[index].flatten()) or failure.cause
    elif index == 0 and point.subject.declares and not point.surrogate:
        for wanted, got in zip(outputs, point.outputs):
            failures += point.tolerance.compare(
                exact(wanted), got, Failure(mode="forward", against="the reference", subject="output")
            )
    return failures


def _against_differences(point: Point, index: int) -> list[Failure]:
    path, gradient = point.paths[index], point.gradients[index]
    slopes = point.slopes(index)
    unresolved = [_unresolved(slope) for slope in slopes]
    if sum(int(mask.sum()) for mask in unresolved) > sum(mask.numel() for mask in unresolved) / 2:
        return [Failure(_UNSETTLED, mode="backward", subject=path)]
    # Outputs with no usable slope are left out, or their error would hide every other.
    weights = [cotangent * ~mask for cotangent, mask in zip(point.cotangents, unresolved)]
    if not all(map(torch.equal, weights, point.cotangents)):
        gradient = point.gradients_for(weights)[index]
    expected, actual = weighed(slopes, weights), dot([gradient], [point.direction[index]])
    typical = float(finite_size(gradient * point.direction[index]).norm())
    failure = Failure(mode="backward", against="finite differences", subject=path, element=ALONG_DIRECTION)
    if not point.tolerance.compare(expected, actual, failure, typical):
        return []
    found = _worst_element(point, index) or [failure]
    # A rule for symmetric matrices, such as Cholesky's, need be right only among them.
    if point.keep_symmetric(index) and not _against_differences(point, index):
        return []
    return found


def _unresolved(slope: Estimate) -> Tensor:
    size = slope.value.abs()
    is_zero = (size <= slope.error) & (slope.error < _ZERO_ERROR)
    return (slope.error > _USABLE_ERROR * (size + size.mean())) & ~is_zero


def _worst_element(point: Point, index: int) -> list[Failure]:
    """The failure at the worst of a few elements: a random sample, and the one that bisection finds."""
    primal, gradient = point.primals[index], point.gradients[index].flatten()
    sample = point.shuffled(primal.numel())[:_SAMPLES].tolist()
    chosen = torch.tensor(sorted({*sample, _halve(point, index)}))
    estimates = [_of_element(point, index, int(position)) for position in chosen]
    value, error, kink = map(torch.stack, zip(*estimates))
    # Narrowed first, since the device may have no double precision.
    narrowed = value.to(primal.dtype), error.to(primal.dtype.to_real()), kink
    expected = Estimate(*(part.to(primal.device) for part in narrowed))
    failure = Failure(mode="backward", against="finite differences", subject=point.paths[index])
    if not point.tolerance.compare(expected, gradient[chosen], failure):
        return []
    among_chosen = int(failure.element.strip("[]"))
    failure.element = index_text(int(chosen[among_chosen]), primal.shape)
    if failure.cause != KINK:
        flat = "" if expected.value.any() else FLAT
        failure.cause = flat or _deeper_cause(point, index, chosen, expected.value) or failure.cause
    return [failure]


def _along(point: Point, index: int, direction: Tensor) -> Estimate:
    slopes = point.differences(point.only(index, direction))
    return weighed(slopes, [u * slope.error.isfinite() for u, slope in zip(point.cotangents, slopes)])


def _of_element(point: Point, index: int, position: int) -> Estimate:
    step = torch.zeros_like(point.primals[index], memory_format=torch.contiguous_format)
    length = float(point.direction[index].flatten()[position].abs())
    step.view(-1)[position] = length
    value, error, kink = _along(point, index, step)
    if step.is_complex():
        imaginary = _along(point, index, 1j * step)
        value, error, kink = value + 1j * imaginary.value, error + imaginary.error, kink | imaginary.kink
    return Estimate(value / length, error / length, kink)


def _halve(point: Point, index: int) -> int:
    """Find an element that disagrees, by bisection on the larger part of the disagreement."""
    direction, gradient = point.direction[index], point.gradients[index]
    if not gradient.isfinite().all():
        return int((~gradient.isfinite()).flatten().int().argmax())
    positions = torch.arange(direction.numel(), device=direction.device).view(direction.shape)

    def disagreement(start: int, stop: int) -> float:
        part = direction * ((positions >= start) & (positions < stop))
        return float(_along(point, index, part).value - dot([gradient], [part]))

    start, stop = 0, direction.numel()
    total = disagreement(start, stop)
    while stop - start > 1:
        middle = (start + stop) // 2
        left = disagreement(start, middle)
        if abs(left) >= abs(total - left):
            stop, total = middle, left
        else:
            start, total = middle, total - left
    return start


def _ignores_cotangent(point: Point, index: int) -> bool:
    other = point.gradients_for([-3 * u for u in point.cotangents])
    return alike(point.gradients[index], other[index])


def _deeper_cause(point: Point, index: int, chosen: Tensor, expected: Tensor) -> str:
    """Name a mistake that shows only by comparing with other gradients, or return an empty string."""
    gradient = point.gradients[index]

    def explains(candidate: Tensor) -> bool:
        return candidate.shape == gradient.shape and alike(expected, candidate.flatten()[chosen])

    if _ignores_cotangent(point, index):
        return _IGNORED
    for other, path in zip(point.gradients, point.paths):
        if other is not gradient and explains(other):
            return f"swapped gradients: the one that belongs here was returned for `{path}`."
    if gradient.is_complex():
        mirrored = point.gradients_for([u.conj().resolve_conj() for u in point.cotangents])[index]
        if explains(mirrored.conj()):
            return CONJUGATE
    if gradient.dim() >= 2 and explains(gradient.mT):
        return "the gradient is transposed."
    return ""
