"""The modes that `check` runs a rule in. `MODES`, at the end, lists them in order."""

import types
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, func
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from torchrules._differences import Flat, Tensors, exact, weighed
from torchrules.testing._check.compare import ZERO
from torchrules.testing._check.flat import as_leaves, dot, func_pull, func_push, gradients, pull, stacked
from torchrules.testing._check.point import Point
from torchrules.testing._check.verdict import ALONG_DIRECTION, Failure, Refusal

#: How far the second example of a batch lies from the first, along the direction.
_NEARBY = 0.01
_Push = Callable[[Flat, Tensors, Tensors], list[Tensor]]
_DETACHED = "the derivative uses a value that is detached or was saved from inside forward."
#: A second derivative this much smaller than the first is compared absolutely.
_SLIGHT_CURVATURE = 1e-2


# The reverse modes and vmap, against plain `backward`.


def _check_backward(point: Point) -> list[Failure]:
    """Check the gradient of each input when no other needs one."""
    found = [pull(point.of_one_input(i), [x], point.cotangents)[1][0] for i, x in enumerate(point.primals)]
    failures = _same(point, point.gradients, found, point.paths, "backward for all inputs")
    for failure in failures:
        failure.cause = "the gradient depends on which other inputs need one. Look at the use of `needs`."
    return failures


def _check_vjp(point: Point) -> list[Failure]:
    return _same_as_backward(point, *func_pull(point.subject, point.primals, point.cotangents))


def _check_jacrev(point: Point) -> list[Failure]:
    others = [point.draw(out) for out in point.outputs]
    pullback = func.vjp(point.subject, point.primals)[1]
    (found,) = func.vmap(pullback, randomness="same")(stacked([point.cotangents, others]))
    expected = stacked([point.gradients, point.gradients_for(others)])
    return _same(point, expected, found, point.paths, "backward")


def _check_vmap(point: Point) -> list[Failure]:
    """Check vmap with every input batched in front, then at the back; then only the first, and only the last."""
    count, nearby = len(point.primals), _nearby(point)
    batchings: list[list[int | None]] = [[0] * count, [-1] * count]
    if count > 1:
        batchings += [[0 if i == alone else None for i in range(count)] for alone in (0, count - 1)]
    for dims in batchings:
        if failures := _against_a_loop(point, nearby, dims):
            return failures
    return []


def _nearby(point: Point) -> Tensors:
    """Inputs a small step away, or the same ones if that would leave the rule's domain."""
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
    return _same_results(point, (stacked(outputs), stacked(found)), batched(batch), "a loop")


def _check_checkpoint(point: Point) -> list[Failure]:
    failures = []
    for reentrant in (False, True):
        leaves = as_leaves(point.primals)
        point.subject.state.restore()
        outputs = checkpoint(lambda *x: tuple(point.subject(x)), *leaves, use_reentrant=reentrant)
        dot(outputs, point.cotangents).backward()
        found = [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in leaves]
        failures += _same_as_backward(point, outputs, found)
    return failures


def _check_autocast(point: Point) -> list[Failure]:
    """Check that the derivative runs after an autocast forward. Half precision is too coarse to compare numbers."""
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


# The forward modes, against finite differences or else against `backward`.


def _check_tangents(push: _Push, point: Point) -> list[Failure]:
    """Check the tangents that `push` gives along each input alone, and then along all together."""
    compare = _against_differences if point.by_differences else _against_backward
    moves = enumerate(zip(point.primals, point.direction))
    parts = [push(point.of_one_input(index), [x], [v]) for index, (x, v) in moves]
    failures = [failure for index, part in enumerate(parts) for failure in compare(point, index, part)]
    if failures or len(parts) == 1:
        return failures
    total = [stack.sum(0) for stack in stacked(parts)]
    together = push(point.subject, point.primals, point.direction)
    return _same(point, total, together, ["all"] * len(total), "each input alone")


def _against_differences(point: Point, index: int, tangents: Tensors) -> list[Failure]:
    failures = []
    for slope, tangent in zip(point.slopes(index), tangents):
        failure = Failure(against="finite differences", subject=point.paths[index])
        failures += point.tolerance.compare(slope, tangent, failure)
        failure.element = f"out{failure.element}"
    return failures


def _against_backward(point: Point, index: int, tangents: Tensors) -> list[Failure]:
    """Check tangents against the gradient, since a jvp and a vjp are each other's transposes."""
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


# The second derivative by each nesting of modes, against finite differences of the gradient.


def _check_double_backward(point: Point) -> list[Failure]:
    leaves = as_leaves(point.primals)
    # `once_differentiable` leaves its mark only if the cotangent requires grad.
    seeds = [cotangent.clone().requires_grad_(not point.subject.is_rule) for cotangent in point.cotangents]
    first = gradients(point.subject(leaves), leaves, seeds, create_graph=True)
    if any(each.grad_fn is not None and each.grad_fn.name().endswith("::Error") for each in first):
        raise Refusal("its backward is marked once_differentiable")
    return _check_product(point, gradients(first, leaves, point.direction))


def _check_forward_over_reverse(point: Point) -> list[Failure]:
    return _check_product(point, func_push(_pulled(point), point.primals, point.direction))


def _check_reverse_over_forward(point: Point) -> list[Failure]:
    return _check_product(point, func_pull(_pushed(point), point.primals, point.cotangents)[1])


def _check_forward_over_forward(point: Point) -> list[Failure]:
    twice = func_push(_pushed(point), point.primals, point.direction)
    return _check_curvature(point, dot(twice, point.cotangents))


def _pulled(point: Point) -> Flat:
    return lambda primals: func_pull(point.subject, primals, point.cotangents)[1]


def _pushed(point: Point) -> Flat:
    return lambda primals: func_push(point.subject, primals, point.direction)


def _check_product(point: Point, product: Tensors) -> list[Failure]:
    """Check a product of the Hessian with the direction."""
    if point.surrogate or point.symmetric:
        return _check_curvature(point, dot(product, point.direction))
    failures = []
    for expected, actual, path in zip(point.curvature, product, point.paths):
        failures += point.tolerance.compare(
            expected, actual, Failure(against="finite differences", subject=path)
        )
    return _with_causes(failures)


def _check_curvature(point: Point, curvature: Tensor) -> list[Failure]:
    """Check a second derivative along the direction."""
    if point.surrogate:  # Its gradient may use `out`, whose true slope is not the surrogate one.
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


# Compile and export, against plain `backward`.


def _check_compile(point: Point) -> list[Failure]:
    subject = point.subject
    compiled = _compiled(lambda primals: subject.traceable(primals))
    return _twice(point, lambda: pull(compiled, point.primals, point.cotangents))


def _check_compile_grad(point: Point) -> list[Failure]:
    subject = point.subject
    compiled = _compiled(lambda primals, cotangents: func_pull(subject.traceable, primals, cotangents))
    return _twice(point, lambda: compiled(point.primals, point.cotangents))


def _check_export(point: Point) -> list[Failure]:
    class Applied(torch.nn.Module):
        def forward(self, primals: Tensors) -> list[Tensor]:
            return point.subject.traceable(primals)

    program = torch.export.export(Applied(), ([x.clone() for x in point.primals],), strict=False).module()
    return _twice(point, lambda: pull(program, point.primals, point.cotangents))


def _compiled(function: Any) -> Any:
    """The function compiled from a copy of its code, so that checks neither share a cache nor use up its limit."""
    code = function.__code__.replace(co_name=f"check_{id(function)}")
    copy = types.FunctionType(code, function.__globals__, closure=function.__closure__)
    return torch.compile(copy, fullgraph=True, backend="aot_eager", dynamic=False)


def _twice(point: Point, run: Callable[[], tuple[Tensors, Tensors]]) -> list[Failure]:
    """Compare the second run with `backward`, since tracing the first may draw random numbers."""
    run()
    point.subject.state.restore()
    return _same_as_backward(point, *run())


def _same(point: Point, expected: Tensors, actual: Tensors, names: list[str], against: str) -> list[Failure]:
    """The failures where two ways of computing the same tensors disagree."""
    failures = []
    for wanted, got, name in zip(expected, actual, names, strict=True):
        failures += point.tolerance.compare(exact(wanted), got, Failure(against=against, subject=name))
    return failures


def _same_results(
    point: Point, expected: tuple[Tensors, Tensors], actual: tuple[Tensors, Tensors], against: str
) -> list[Failure]:
    """Compare two pairs of outputs and gradients. Gradients are compared only if the outputs agree."""
    failures = _same(point, expected[0], actual[0], ["output"] * len(actual[0]), against)
    return failures or _same(point, expected[1], actual[1], point.paths, against)


def _same_as_backward(point: Point, outputs: Tensors, found: Tensors) -> list[Failure]:
    return _same_results(point, (point.outputs, point.gradients), (outputs, found), "backward")


class _ModeCheck(NamedTuple):
    run: Callable[[Point], list[Failure]]
    family: Literal["reverse", "forward", "second", "traced"]


MODES = {
    "backward": _ModeCheck(_check_backward, "reverse"),
    "vjp": _ModeCheck(_check_vjp, "reverse"),
    "jacrev": _ModeCheck(_check_jacrev, "reverse"),
    "vmap": _ModeCheck(_check_vmap, "reverse"),
    "checkpoint": _ModeCheck(_check_checkpoint, "reverse"),
    "autocast": _ModeCheck(_check_autocast, "reverse"),
    "forward_ad": _ModeCheck(partial(_check_tangents, _dual_push), "forward"),
    "jvp": _ModeCheck(partial(_check_tangents, func_push), "forward"),
    "jacfwd": _ModeCheck(partial(_check_tangents, _batched_push), "forward"),
    "double_backward": _ModeCheck(_check_double_backward, "second"),
    "hessian": _ModeCheck(_check_forward_over_reverse, "second"),
    "jacrev_jacfwd": _ModeCheck(_check_reverse_over_forward, "second"),
    "jacfwd_jacfwd": _ModeCheck(_check_forward_over_forward, "second"),
    "compile": _ModeCheck(_check_compile, "traced"),
    "compile_grad": _ModeCheck(_check_compile_grad, "traced"),
    "export": _ModeCheck(_check_export, "traced"),
}
