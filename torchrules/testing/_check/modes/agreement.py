"""Whether two ways of computing the same thing agree."""

from torchrules._differences import Tensors, exact
from torchrules.testing._check.point import Point
from torchrules.testing._check.verdict import Failure


def same(point: Point, expected: Tensors, actual: Tensors, names: list[str], against: str) -> list[Failure]:
    failures = []
    for wanted, got, name in zip(expected, actual, names, strict=True):
        failures += point.tolerance.compare(exact(wanted), got, Failure(against=against, subject=name))
    return failures


def same_results(
    point: Point, expected: tuple[Tensors, Tensors], actual: tuple[Tensors, Tensors], against: str
) -> list[Failure]:
    """Each pair is outputs and gradients. Gradients are compared only where the outputs agree."""
    failures = same(point, expected[0], actual[0], ["output"] * len(actual[0]), against)
    return failures or same(point, expected[1], actual[1], point.paths, against)


def same_as_backward(point: Point, outputs: Tensors, found: Tensors) -> list[Failure]:
    return same_results(point, (point.outputs, point.gradients), (outputs, found), "backward")
