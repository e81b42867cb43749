"""The reverse modes and vmap, against plain `backward`."""

import torch
from torch import func
from torch.utils.checkpoint import checkpoint

from torchrules._differences import Tensors
from torchrules.testing._check.flat import as_leaves, dot, func_pull, gradients, pull, stacked
from torchrules.testing._check.modes.agreement import same, same_as_backward, same_results
from torchrules.testing._check.point import Point
from torchrules.testing._check.verdict import Failure, Refusal

#: How far the second example of a batch lies from the first, along the direction.
_NEARBY = 0.01


def check_backward(point: Point) -> list[Failure]:
    """For each input alone."""
    found = [pull(point.of_one_input(i), [x], point.cotangents)[1][0] for i, x in enumerate(point.primals)]
    failures = same(point, point.gradients, found, point.paths, "backward for all inputs")
    for failure in failures:
        failure.cause = "the gradient depends on which other inputs need one. Look at the use of `needs`."
    return failures


def check_vjp(point: Point) -> list[Failure]:
    return same_as_backward(point, *func_pull(point.subject, point.primals, point.cotangents))


def check_jacrev(point: Point) -> list[Failure]:
    others = [point.draw(out) for out in point.outputs]
    pullback = func.vjp(point.subject, point.primals)[1]
    (found,) = func.vmap(pullback, randomness="same")(stacked([point.cotangents, others]))
    expected = stacked([point.gradients, point.gradients_for(others)])
    return same(point, expected, found, point.paths, "backward")


def check_vmap(point: Point) -> list[Failure]:
    """With every input batched at the front, then at the back; then the first alone, and the last alone."""
    count, nearby = len(point.primals), _nearby(point)
    batchings: list[list[int | None]] = [[0] * count, [-1] * count]
    if count > 1:
        batchings += [[0 if i == alone else None for i in range(count)] for alone in (0, count - 1)]
    for dims in batchings:
        if failures := _against_a_loop(point, nearby, dims):
            return failures
    return []


def _nearby(point: Point) -> Tensors:
    """Other inputs, or the same ones if a step would leave the rule's domain."""
    moved = [x + _NEARBY * v for x, v in zip(point.primals, point.direction)]
    try:
        outputs = point.subject(moved)
    except Exception:
        return point.primals
    usable = all(new.shape == old.shape and new.isfinite().all() for new, old in zip(outputs, point.outputs))
    return moved if usable else point.primals


def _against_a_loop(point: Point, nearby: Tensors, dims: list[int | None]) -> list[Failure]:
    first = point.primals
    second = [x if dim is None else y for x, y, dim in zip(first, nearby, dims)]
    outputs, found = zip(*(pull(point.subject, example, point.cotangents) for example in (first, second)))
    batch = [x if dim is None else torch.stack([x, y], dim) for x, y, dim in zip(first, second, dims)]
    batched = func.vmap(lambda x: func_pull(point.subject, x, point.cotangents), (dims,), randomness="same")
    return same_results(point, (stacked(outputs), stacked(found)), batched(batch), "a loop")


def check_checkpoint(point: Point) -> list[Failure]:
    failures = []
    for reentrant in (False, True):
        leaves = as_leaves(point.primals)
        point.subject.state.restore()
        outputs = checkpoint(lambda *x: tuple(point.subject(x)), *leaves, use_reentrant=reentrant)
        dot(outputs, point.cotangents).backward()
        found = [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in leaves]
        failures += same_as_backward(point, outputs, found)
    return failures


def check_autocast(point: Point) -> list[Failure]:
    """Half precision is too coarse to compare numbers. The derivative must cope with the dtypes."""
    given = point.as_given
    leaves = as_leaves(given.primals)
    if not any(leaf.dtype == torch.float32 for leaf in leaves):
        raise Refusal("autocast acts only on float32 inputs")
    try:
        with torch.autocast(leaves[0].device.type):
            outputs = given(leaves)
    except Exception as error:
        raise Refusal(f"forward does not run in half precision: {error}") from error
    gradients(outputs, leaves, [point.draw(out) for out in outputs])
    return []
