"""The checks of what a rule must do whatever its numbers are: change nothing, be elementwise, keep dtypes."""

import itertools
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from torchrules._differences import DOUBLE, SINGLE, exact, precision
from torchrules._interop.functions.by_hand import as_tuple
from torchrules._rule.reading.places import same_values
from torchrules._structures.tree import flatten, leaf_paths
from torchrules.testing._check.flat import as_leaves, pull
from torchrules.testing._check.point import Point
from torchrules.testing._check.subject import Subject, comparable
from torchrules.testing._check.verdict import Failure

#: Multiplying by this moves a value far enough to show through rounding.
_FAR = 7


def changes_nothing(point: Point) -> list[Failure]:
    """Check that no input, output or cotangent changes. Values are compared, as `.data` leaves no other trace."""
    subject = point.subject
    leaves = as_leaves(point.primals)
    arguments = subject.arguments(leaves)
    watched = _trainable_tensors(subject, arguments)
    before = {path: tensor.detach().clone() for path, tensor in watched.items()}
    nodes = {path: tensor.grad_fn for path, tensor in watched.items()}

    outputs = subject.applied_to(arguments)
    # A Function that calls `mark_dirty` has declared its change.
    watched = {path: tensor for path, tensor in watched.items() if tensor.grad_fn is nodes[path]}
    if failures := _changed(watched, before, "forward"):
        return failures
    pairs = [(out, u) for out, u in zip(outputs, point.cotangents) if out.requires_grad]
    if not pairs:
        return []
    seeds = [cotangent.clone() for _, cotangent in pairs]
    for number, ((out, cotangent), seed) in enumerate(zip(pairs, seeds)):
        suffix = f"[{number}]" if len(pairs) > 1 else ""
        watched |= {f"grad{suffix}": seed, f"out{suffix}": out}
        before |= {f"grad{suffix}": cotangent, f"out{suffix}": out.detach().clone()}
    torch.autograd.grad([out for out, _ in pairs], leaves, seeds, allow_unused=True)
    return _changed(watched, before, "backward")


def _trainable_tensors(subject: Subject, arguments: list[Any]) -> dict[str, Tensor]:
    """The arguments' tensors by path, without buffers and what `mutates` names, which are meant to change."""
    found = {}
    for name, argument in zip(subject.names, arguments):
        tensors, layout = flatten(None if name.partition("[")[0] in subject.mutates else argument, name)
        for path, tensor, frozen in zip(leaf_paths(layout), tensors, layout.frozen):
            if not frozen or tensor is argument:
                found[path] = tensor
    return found


def _changed(now: dict[str, Tensor], before: dict[str, Tensor], mode: str) -> list[Failure]:
    return [
        Failure(f"`{path}` is changed in place. Work on a copy.", mode=mode)
        for path, tensor in now.items()
        if not same_values(comparable(tensor.detach()), comparable(before[path]))
    ]


def is_elementwise(point: Point) -> list[Failure]:
    """Check a `partials` rule: changing half of an input must leave the outputs at the other half alone."""
    if not point.subject.writes("partials"):
        return []
    (out,) = point.outputs
    for index, (primal, path) in enumerate(zip(point.primals, point.paths)):
        if primal.numel() < 2:
            continue
        half = (point.shuffled(primal.numel()) % 2 == 0).view(primal.shape).to(primal.device)
        for changed, far in itertools.product((half, ~half), (False, True)):
            # A value from elsewhere in the tensor is in the domain. A far one may not be.
            other = torch.where(changed, _FAR * primal if far else primal[~changed][0], primal)
            try:
                (moved,) = point.of_one_input(index)([other])
            except Exception:
                if far:
                    continue
                raise
            failure = Failure(mode="forward", against="the output before", subject=path)
            if point.tolerance.compare(exact(out), torch.where(changed, out, moved.detach()), failure):
                failure.cause = (
                    "forward is not elementwise: this output moved when other elements did. "
                    "`partials` cannot describe that; write `vjp` or `jvp`."
                )
                return [failure]
    return []


def keeps_dtypes(point: Point) -> list[Failure]:
    """Check that the rule also works on the inputs in the precision in which they were given."""
    given = point.as_given
    leaves = as_leaves(given.primals)
    outputs = given(leaves)
    cotangents = [point.draw(out) for out in outputs]
    failures = [] if given.is_rule else _returned_dtypes(given, outputs, cotangents)
    found = pull(given, given.primals, cotangents)[1]
    for path, primal, gradient, wide in zip(given.paths, given.primals, found, point.gradients):
        eps = torch.finfo(primal.dtype).eps
        if eps < SINGLE and wide.isfinite().all() and not gradient.isfinite().all():
            cause = f"the gradient is not finite in {primal.dtype}."
            failures.append(Failure(cause, mode="backward", subject=path))
        if eps < DOUBLE and _was_rounded(point, gradient):
            cause = f"the gradient went through a dtype narrower than its input's {primal.dtype}."
            failures.append(Failure(cause, mode="backward", subject=path))
    return failures


def _was_rounded(point: Point, gradient: Tensor) -> bool:
    """Whether a double-precision gradient fits single precision, and neither chance nor `forward` explains that."""
    if precision(gradient) < DOUBLE or gradient.numel() < 2:
        return False
    is_nonzero = bool(gradient.abs().max() > point.tolerance.floor)
    return is_nonzero and point.by_differences and point.computes_in_double()


def _returned_dtypes(given: Subject, outputs: list[Tensor], cotangents: list[Tensor]) -> list[Failure]:
    """Check the dtypes that a Function's backward returns, before autograd silently casts them."""
    node: Any = outputs[0].grad_fn
    if len(outputs) > 1 or not isinstance(node, BackwardCFunction):
        return []
    try:
        with torch.no_grad():
            returned = as_tuple(node.apply(*cotangents))
    except TypeError:  # It has further outputs, without gradients.
        return []
    failures = []
    for name, value, gradient in zip(given.names, given.inputs, returned):
        is_checked = name in given.paths and isinstance(gradient, Tensor)
        if is_checked and gradient.dtype not in (value.dtype, outputs[0].dtype):
            cause = f"the gradient's dtype is {gradient.dtype}, but the input's is {value.dtype}."
            failures.append(Failure(cause, mode="backward", subject=name))
    return failures
