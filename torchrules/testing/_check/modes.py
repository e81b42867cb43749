"""Each of torch's modes, against finite differences or against plain `backward`."""

import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, func
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from torchrules.testing._check.compare import ZERO
from torchrules.testing._check.differences import exact, weighed
from torchrules.testing._check.point import Point
from torchrules.testing._check.subject import Flat, Tensors, dot, gradients, pull
from torchrules.testing._check.verdict import Failure, Refusal

Failures = list[Failure]


def _same(point: Point, expected: Tensors, actual: Tensors, names: list[str], against: str) -> Failures:
    rows = zip(expected, actual, names, strict=True)
    return [
        f for e, a, name in rows for f in point.tolerance.compare(exact(e), a, Failure("", "", against, name))
    ]


def _as_backward(point: Point, outputs: Tensors, found: Tensors) -> Failures:
    return _same(point, point.outputs, outputs, ["output"] * len(outputs), "backward") or _same(
        point, point.gradients, found, point.paths, "backward"
    )


def _pulled(function: Flat, primals: Tensors, cotangents: Tensors) -> tuple[list[Tensor], list[Tensor]]:
    outputs, pullback = func.vjp(function, list(primals))[:2]
    return outputs, pullback([u.clone() for u in cotangents])[0]


def _pushed(function: Flat, primals: Tensors, direction: Tensors) -> list[Tensor]:
    return func.jvp(function, (list(primals),), (list(direction),))[1]  # type: ignore[no-any-return]


def _of_one(point: Point, index: int) -> Flat:
    """The rule as a function of one input, so that the others have no gradient and no tangent."""
    return lambda one: point.subject([one[0] if i == index else x for i, x in enumerate(point.primals)])


def _each_alone(point: Point) -> Failures:
    found = [pull(_of_one(point, i), [x], point.cotangents)[1][0] for i, x in enumerate(point.primals)]
    failures = _same(point, point.gradients, found, point.paths, "backward for all inputs")
    for failure in failures:
        failure.cause = "the gradient depends on which other inputs need one. Look at the use of `needs`."
    return failures


def _vjp(point: Point) -> Failures:
    return _as_backward(point, *_pulled(point.subject, point.primals, point.cotangents))


def _jacrev(point: Point) -> Failures:
    others = [point.draw(out) for out in point.outputs]
    pullback = func.vjp(point.subject, point.primals)[1]
    (found,) = func.vmap(pullback, randomness="same")(_stacked([point.cotangents, others]))
    return _same(
        point, _stacked([point.gradients, point.gradients_for(others)]), found, point.paths, "backward"
    )


def _stacked(samples: list[Any], dim: int = 0) -> list[Tensor]:
    return [torch.stack(column, dim) for column in zip(*samples)]


def _vmap(point: Point) -> Failures:
    subject, first = point.subject, point.primals
    moved = [x + 0.01 * v for x, v in zip(first, point.direction)]
    try:
        usable = all(a.shape == b.shape and a.isfinite().all() for a, b in zip(subject(moved), point.outputs))
    except Exception:  # It has left the domain.
        usable = False
    count = len(first)
    batchings: list[list[int | None]] = [[0] * count, [-1] * count]
    batchings += [[0 if i == one else None for i in range(count)] for one in {0, count - 1} if count > 1]
    for dims in batchings:
        second = [x if dim is None or not usable else y for x, y, dim in zip(first, moved, dims)]
        looped = [pull(subject, sample, point.cotangents) for sample in (first, second)]
        batch = [x if dim is None else torch.stack([x, y], dim) for x, y, dim in zip(first, second, dims)]
        both = func.vmap(lambda x: _pulled(subject, x, point.cotangents), (dims,), randomness="same")
        outputs, found = both(batch)
        failures = _same(
            point, _stacked([o for o, _ in looped]), outputs, ["output"] * len(outputs), "a loop"
        )
        if failures := failures or _same(
            point, _stacked([g for _, g in looped]), found, point.paths, "a loop"
        ):
            return failures
    return []


def _checkpoint(point: Point) -> Failures:
    failures = []
    for reentrant in (False, True):
        leaves = [primal.clone().requires_grad_() for primal in point.primals]
        point.subject.state.restore()
        outputs = checkpoint(lambda *x: tuple(point.subject(x)), *leaves, use_reentrant=reentrant)
        dot(outputs, point.cotangents).backward()
        found = [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in leaves]
        failures += _as_backward(point, outputs, found)
    return failures


def _autocast(point: Point) -> Failures:
    """Half precision is too coarse to compare numbers. The derivative must cope with the dtypes."""
    given = point.as_given
    leaves = [primal.clone().requires_grad_() for primal in given.primals]
    if not any(leaf.dtype == torch.float32 for leaf in leaves):
        raise Refusal("autocast acts only on float32 inputs")
    try:
        with torch.autocast(leaves[0].device.type):
            outputs = given(leaves)
    except Exception as error:
        raise Refusal(f"forward does not run in half precision: {error}") from error
    gradients(outputs, leaves, [point.draw(out) for out in outputs])
    return []


def _compiled(function: Any) -> Any:
    """With code of its own, so that checks neither share a cache nor use up its limit."""
    code = function.__code__.replace(co_name=f"check_{id(function)}")
    copy = types.FunctionType(code, function.__globals__, closure=function.__closure__)
    return torch.compile(copy, fullgraph=True, backend="aot_eager", dynamic=False)


def _twice(point: Point, run: Callable[[], tuple[Tensors, Tensors]]) -> Failures:
    """Tracing may draw random numbers, so a random rule is compared on its second run."""
    run()
    point.subject.state.restore()
    return _as_backward(point, *run())


def _compile(point: Point) -> Failures:
    subject = point.subject
    compiled = _compiled(lambda primals: subject.traceable(primals))
    return _twice(point, lambda: pull(compiled, point.primals, point.cotangents))


def _compile_grad(point: Point) -> Failures:
    subject = point.subject
    compiled = _compiled(lambda primals, cotangents: _pulled(subject.traceable, primals, cotangents))
    return _twice(point, lambda: compiled(point.primals, point.cotangents))


def _export(point: Point) -> Failures:
    class Applied(torch.nn.Module):
        def forward(self, primals: Tensors) -> list[Tensor]:
            return point.subject.traceable(primals)

    program = torch.export.export(Applied(), ([x.clone() for x in point.primals],), strict=False).module()
    return _twice(point, lambda: pull(program, point.primals, point.cotangents))


def _forward_mode(push: Callable[[Flat, Tensors, Tensors], list[Tensor]]) -> Callable[[Point], Failures]:
    def run(point: Point) -> Failures:
        failures = []
        for index, (primal, path, v) in enumerate(zip(point.primals, point.paths, point.direction)):
            tangents = push(_of_one(point, index), [primal], [v])
            if point.by_differences:
                for slope, tangent in zip(point.slopes(index), tangents):
                    found = point.tolerance.compare(
                        slope, tangent, Failure("", "", "finite differences", path)
                    )
                    failures += [_in_output(failure) for failure in found]
            else:
                expected, typical = dot([point.gradients[index]], [v]), (point.gradients[index] * v).norm()
                failure = Failure("", "", "backward", path, "a random direction")
                failures += point.tolerance.compare(
                    exact(expected), dot(tangents, point.cotangents), failure, float(typical)
                )
        if not failures and len(point.primals) > 1:
            parts = [push(_of_one(point, i), [x], [point.direction[i]]) for i, x in enumerate(point.primals)]
            together = push(point.subject, point.primals, point.direction)
            total = [stack.sum(0) for stack in _stacked(parts)]
            failures = _same(point, total, together, ["all"] * len(total), "each input alone")
        return failures

    return run


def _in_output(failure: Failure) -> Failure:
    failure.element = f"out{failure.element}"
    return failure


def _dual(function: Flat, primals: Tensors, direction: Tensors) -> list[Tensor]:
    with forward_ad.dual_level():
        outputs = function([forward_ad.make_dual(x, v) for x, v in zip(primals, direction)])
        pairs = [forward_ad.unpack_dual(out) for out in outputs]
    return [torch.zeros_like(out) if tangent is None else tangent for out, tangent in pairs]


def _batched_push(function: Flat, primals: Tensors, direction: Tensors) -> list[Tensor]:
    batch = [torch.stack([-2 * v, v]) for v in direction]
    return [t[1] for t in func.vmap(lambda v: _pushed(function, primals, v), randomness="same")(batch)]


def _second_order(second: Callable[[Point], Tensors | Tensor]) -> Callable[[Point], Failures]:
    """`second` gives the Hessian's product with the direction, or the direction's product with that."""

    def run(point: Point) -> Failures:
        found = second(point)
        if not isinstance(found, Tensor) and not point.surrogate and not point.symmetric:
            rows = zip(point.curvature, found, point.paths)
            compared = [
                point.tolerance.compare(e, a, Failure("", "", "finite differences", p)) for e, a, p in rows
            ]
            failures = [failure for some in compared for failure in some]
        else:
            total = found if isinstance(found, Tensor) else dot(found, point.direction)
            if point.surrogate:  # Its gradient may use `out`, whose slope is not the rule's.
                expected, against = (
                    exact(point.first_curvature(total.detach())),
                    "the first such mode",
                )
            else:
                expected, against = weighed(point.curvature, point.direction), "finite differences"
            typical = float(dot([g.abs() for g in point.gradients], [v.abs() for v in point.direction]))
            failure = Failure("", "", against, "all", "a random direction")
            failures = point.tolerance.compare(expected, total, failure, 1e-2 * typical)
        for failure in failures:
            if failure.cause in ("", ZERO):
                failure.cause = (
                    "the derivative uses a value that is detached or was saved from inside forward."
                )
        return failures

    return run


def _double_backward(point: Point) -> Tensors:
    leaves = [primal.clone().requires_grad_() for primal in point.primals]
    # `once_differentiable` leaves its mark only if the cotangent requires grad.
    seeds = [u.clone().requires_grad_(not point.subject.is_rule) for u in point.cotangents]
    outputs = point.subject(leaves)
    first = gradients(outputs, leaves, seeds, create_graph=True)
    if any(
        gradient.grad_fn is not None and gradient.grad_fn.name().endswith("::Error") for gradient in first
    ):
        raise Refusal("its backward is marked once_differentiable")
    return gradients(first, leaves, point.direction)


def _forward_over_reverse(point: Point) -> Tensors:
    return _pushed(lambda x: _pulled(point.subject, x, point.cotangents)[1], point.primals, point.direction)


def _reverse_over_forward(point: Point) -> Tensors:
    return _pulled(lambda x: _pushed(point.subject, x, point.direction), point.primals, point.cotangents)[1]


def _forward_over_forward(point: Point) -> Tensor:
    twice = _pushed(lambda x: _pushed(point.subject, x, point.direction), point.primals, point.direction)
    return dot(twice, point.cotangents)


class Mode(NamedTuple):
    run: Callable[[Point], Failures]
    #: "reverse", "forward", "second" or "traced".
    family: str


MODES = {
    "backward": Mode(_each_alone, "reverse"),
    "vjp": Mode(_vjp, "reverse"),
    "jacrev": Mode(_jacrev, "reverse"),
    "vmap": Mode(_vmap, "reverse"),
    "checkpoint": Mode(_checkpoint, "reverse"),
    "autocast": Mode(_autocast, "reverse"),
    "forward_ad": Mode(_forward_mode(_dual), "forward"),
    "jvp": Mode(_forward_mode(_pushed), "forward"),
    "jacfwd": Mode(_forward_mode(_batched_push), "forward"),
    "double_backward": Mode(_second_order(_double_backward), "second"),
    "hessian": Mode(_second_order(_forward_over_reverse), "second"),
    "jacrev_jacfwd": Mode(_second_order(_reverse_over_forward), "second"),
    "jacfwd_jacfwd": Mode(_second_order(_forward_over_forward), "second"),
    "compile": Mode(_compile, "traced"),
    "compile_grad": Mode(_compile_grad, "traced"),
    "export": Mode(_export, "traced"),
}
