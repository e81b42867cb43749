"""What a rule must do, or not do, whatever its numbers are."""

import itertools
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from torchrules._structures.arguments import Result
from torchrules._structures.tree import flatten, leaf_paths
from torchrules.testing._check.differences import exact, precision
from torchrules.testing._check.point import Point
from torchrules.testing._check.subject import Subject, pull
from torchrules.testing._check.verdict import Failure


def changes_nothing(point: Point) -> list[Failure]:
    """By value, since a change through `.data` or NumPy leaves no other trace."""
    subject = point.subject
    leaves = [primal.clone().requires_grad_() for primal in point.primals]
    arguments = subject.arguments(leaves)
    watched: dict[str, Tensor] = {}
    for name, argument in zip(subject.names, arguments):
        tensors, layout = flatten(argument, name)
        buffers = [fixed and not isinstance(argument, Tensor) for fixed in layout.frozen]
        watched |= {path: t for path, t, fixed in zip(leaf_paths(layout), tensors, buffers) if not fixed}
    before = {path: tensor.detach().clone() for path, tensor in watched.items()}
    nodes = {path: tensor.grad_fn for path, tensor in watched.items()}

    outputs = Result(subject.rule.apply(*arguments, **subject.options)).inexact
    # A Function that calls `mark_dirty` has declared its change.
    watched = {path: tensor for path, tensor in watched.items() if tensor.grad_fn is nodes[path]}
    if failures := _changed(watched, before, "forward"):
        return failures
    pairs = [(out, u) for out, u in zip(outputs, point.cotangents) if out.requires_grad]
    for number, (out, cotangent) in enumerate(pairs):
        suffix = f"[{number}]" if len(pairs) > 1 else ""
        watched |= {f"grad{suffix}": cotangent.clone(), f"out{suffix}": out}
        before |= {f"grad{suffix}": cotangent, f"out{suffix}": out.detach().clone()}
    if pairs:
        seeds = [tensor for path, tensor in list(watched.items())[-2 * len(pairs) :: 2]]
        torch.autograd.grad([out for out, _ in pairs], leaves, seeds, allow_unused=True)
    return _changed(watched, before, "backward")


def _changed(now: dict[str, Tensor], before: dict[str, Tensor], mode: str) -> list[Failure]:
    return [
        Failure(mode, f"`{path}` is changed in place. Work on a copy.")
        for path, tensor in now.items()
        if not ((tensor == before[path]) | (tensor.isnan() & before[path].isnan())).all()
    ]


def is_elementwise(point: Point) -> list[Failure]:
    """Changing half of an input must leave the outputs at the other half alone."""
    if not point.subject.writes("partials"):
        return []
    (out,) = point.outputs
    for index, (primal, path) in enumerate(zip(point.primals, point.paths)):
        if primal.numel() < 2:
            continue
        order = torch.randperm(primal.numel(), generator=point.generator, device="cpu")
        half = (order % 2 == 0).view(primal.shape).to(primal.device)
        for changed, far in itertools.product((half, ~half), (False, True)):
            # A value from elsewhere in the tensor is in the domain. A far one shows even through rounding.
            other = torch.where(changed, 7 * primal if far else primal[~changed][0], primal)
            try:
                (moved,) = point.subject([other if i == index else x for i, x in enumerate(point.primals)])
            except Exception:
                if far:
                    continue
                raise
            failure = Failure("forward", against="the output before", subject=path)
            if point.tolerance.compare(exact(out), torch.where(changed, out, moved.detach()), failure):
                failure.cause = (
                    "forward is not elementwise: this output moved when other elements did. "
                    "`partials` cannot describe that; write `vjp` or `jvp`."
                )
                return [failure]
    return []


def keeps_dtypes(point: Point) -> list[Failure]:
    """The rule must also work on the inputs as they were given, whatever their precision."""
    given = point.as_given
    leaves = [primal.clone().requires_grad_() for primal in given.primals]
    outputs = given(leaves)
    cotangents = [point.draw(out) for out in outputs]
    failures = [] if given.is_rule else _returned_dtypes(given, outputs, cotangents)
    found = pull(given, given.primals, cotangents)[1]
    for path, primal, gradient, wide in zip(given.paths, given.primals, found, point.gradients):
        eps = torch.finfo(primal.dtype).eps
        if eps < 1e-4 and wide.isfinite().all() and not gradient.isfinite().all():
            failures.append(
                Failure("backward", f"the gradient is not finite in {primal.dtype}.", subject=path)
            )
        rounded = (
            eps < 1e-10 < precision(gradient)
            and gradient.numel() > 1
            and bool(gradient.abs().max() > point.tolerance.floor)
        )
        if rounded and point.by_differences and point.computes_in_double():
            cause = f"the gradient went through a dtype narrower than its input's {primal.dtype}."
            failures.append(Failure("backward", cause, subject=path))
    return failures


def _returned_dtypes(given: Subject, outputs: list[Tensor], cotangents: list[Tensor]) -> list[Failure]:
    """Autograd casts what a Function's backward returns, without a word."""
    failures = []
    node: Any = next((out.grad_fn for out in outputs if isinstance(out.grad_fn, BackwardCFunction)), None)
    if node is None or len(outputs) > 1:
        return []
    try:
        with torch.no_grad():
            returned = node.apply(*cotangents)
    except TypeError:  # It has further outputs, without gradients.
        return []
    for name, value, gradient in zip(
        given.names, given.inputs, returned if isinstance(returned, tuple) else [returned]
    ):
        if (
            name in given.paths
            and isinstance(gradient, Tensor)
            and gradient.dtype not in (value.dtype, outputs[0].dtype)
        ):
            cause = f"the gradient's dtype is {gradient.dtype}, but the input's is {value.dtype}."
            failures.append(Failure("backward", cause, subject=name))
    return failures
