"""The second derivative by each nesting of modes, against finite differences of the gradient."""

from torch import Tensor

from torchrules._differences import Flat, Tensors, exact, weighed
from torchrules.testing._check.compare import ZERO
from torchrules.testing._check.flat import as_leaves, dot, func_pull, func_push, gradients
from torchrules.testing._check.point import Point
from torchrules.testing._check.verdict import ALONG_DIRECTION, Failure, Refusal

_DETACHED = "the derivative uses a value that is detached or was saved from inside forward."
#: A second derivative this much smaller than the first is compared absolutely.
_SLIGHT_CURVATURE = 1e-2


def check_double_backward(point: Point) -> list[Failure]:
    leaves = as_leaves(point.primals)
    # `once_differentiable` leaves its mark only if the cotangent requires grad.
    seeds = [cotangent.clone().requires_grad_(not point.subject.is_rule) for cotangent in point.cotangents]
    first = gradients(point.subject(leaves), leaves, seeds, create_graph=True)
    if any(each.grad_fn is not None and each.grad_fn.name().endswith("::Error") for each in first):
        raise Refusal("its backward is marked once_differentiable")
    return _check_product(point, gradients(first, leaves, point.direction))


def check_forward_over_reverse(point: Point) -> list[Failure]:
    return _check_product(point, func_push(_pulled(point), point.primals, point.direction))


def check_reverse_over_forward(point: Point) -> list[Failure]:
    return _check_product(point, func_pull(_pushed(point), point.primals, point.cotangents)[1])


def check_forward_over_forward(point: Point) -> list[Failure]:
    twice = func_push(_pushed(point), point.primals, point.direction)
    return _check_curvature(point, dot(twice, point.cotangents))


def _pulled(point: Point) -> Flat:
    return lambda primals: func_pull(point.subject, primals, point.cotangents)[1]


def _pushed(point: Point) -> Flat:
    return lambda primals: func_push(point.subject, primals, point.direction)


def _check_product(point: Point, product: Tensors) -> list[Failure]:
    """`product` is the Hessian's with the direction."""
    if point.surrogate or point.symmetric:
        return _check_curvature(point, dot(product, point.direction))
    failures = []
    for expected, actual, path in zip(point.curvature, product, point.paths):
        failures += point.tolerance.compare(
            expected, actual, Failure(against="finite differences", subject=path)
        )
    return _with_causes(failures)


def _check_curvature(point: Point, curvature: Tensor) -> list[Failure]:
    """`curvature` is the second derivative along the direction."""
    if point.surrogate:  # Its gradient may use `out`, whose slope is not the rule's.
        expected, against = exact(point.first_curvature(curvature.detach())), "the first such mode"
    else:
        expected, against = weighed(point.curvature, point.direction), "finite differences"
    slope = float(dot([g.abs() for g in point.gradients], [v.abs() for v in point.direction]))
    failure = Failure(against=against, subject="all", element=ALONG_DIRECTION)
    return _with_causes(point.tolerance.compare(expected, curvature, failure, _SLIGHT_CURVATURE * slope))


def _with_causes(failures: list[Failure]) -> list[Failure]:
    for failure in failures:
        if failure.cause in ("", ZERO):
            failure.cause = _DETACHED
    return failures
