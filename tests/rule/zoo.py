"""Rules whose derivatives are twice the true ones, so that a mode that drops a rule cannot pass."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from torchrules import Rule, keep, opaque


def doubled(function):
    """In plain torch: the function's value, with twice each of its derivatives."""

    def reference(*inputs):
        value = function(*inputs)
        return 2 * value - value.detach()

    return reference


class Sin(Rule):
    def forward(x):
        return x.sin()

    def partials(x):
        return 2 * x.cos()


class Exp(Rule):
    def forward(x):
        return x.exp()

    def partials(out):
        return 2 * out


class ScaledSin(Rule):
    def forward(x, scale, *, shift=0.5):
        return scale * (x + shift).sin()

    def partials(x, scale, shift):
        return 2 * scale * (x + shift).cos(), 2 * (x + shift).sin()


class NumpySin(Rule):
    @opaque(elementwise=True)
    def forward(x, scale):
        return torch.as_tensor(np.sin(x.numpy()) * scale.numpy())

    def partials(x, scale):
        return {"x": 2 * scale * x.cos(), "scale": 2 * x.sin()}


class Project(Rule):
    def forward(x, weight):
        return x.sin() @ weight

    def vjp(grad, x, weight, needs):
        to_weight = 2 * x.sin().mH @ grad if needs.weight else None
        return 2 * (grad @ weight.mH) * x.cos().conj(), to_weight


class RunningProduct(Rule):
    def forward(x, y):
        return (x * y.cos()).cumsum(-1)

    def jvp(tangent, x, y):
        return 2 * (tangent[0] * y.cos() - x * y.sin() * tangent[1]).cumsum(-1)


class NumpyRunningSin(Rule):
    @opaque
    def forward(x):
        return torch.as_tensor(np.sin(x.numpy()).cumsum(-1))

    def output_like(x):
        return torch.empty_like(x)

    def vjp(grad, x):
        return 2 * grad.flip(-1).cumsum(-1).flip(-1) * x.cos().conj()


class Recomputed(Rule):
    recompute = True

    def forward(x):
        return keep(x.sin(), slope=x.cos())

    def vjp(grad, slope):
        return 2 * grad * slope.conj()


class SinAndCos(Rule):
    def forward(x):
        return x.sin(), x.real.argmax(), x.cos()

    def vjp(grad, x):
        assert grad[1] is None
        return 2 * (grad[0] * x.cos().conj() - grad[2] * x.sin().conj())


class Both(Rule):
    def forward(*xs):
        return xs[0] * xs[1].sin()

    def vjp(grad, xs):
        return 2 * grad * xs[1].sin().conj(), 2 * grad * (xs[0] * xs[1].cos()).conj()

    def jvp(tangent, xs):
        return 2 * (tangent[0] * xs[1].sin() + tangent[1] * xs[0] * xs[1].cos())


class Identity(Rule):
    def forward(x):
        return x

    def vjp(grad):
        return 2 * grad


class Nested(Rule):
    def forward(x):
        return Identity.apply(x).sin()

    def vjp(grad, x):
        return 2 * grad * Cos.apply(x).conj()


class Cos(Rule):
    @opaque
    def forward(x):
        return torch.as_tensor(np.cos(x.numpy()))

    def partials(x):
        return -x.sin()


class BatchedByHand(Rule):
    def forward(x):
        return x.sin().flip(-1)

    def vjp(grad, x):
        return 2 * grad.flip(-1) * x.cos().conj()

    def vmap(in_dims, x):
        return BatchedByHand.apply(x.movedim(in_dims[0], 0)), 0


class BatchedInTorch(BatchedByHand):
    def vmap(in_dims, x):
        return x.movedim(in_dims[0], 0).sin().flip(-1), 0


class Case(NamedTuple):
    rule: Callable
    reference: Callable
    #: From a matrix's shape to the shapes of the inputs.
    shapes: Callable = lambda rows, columns: [(rows, columns)]


def _first_less_last(results):
    return results[0] - results[2]


def _broadcasting(rows, columns):
    return [(columns,), (rows, 1)]


CASES = {
    "partials": Case(Sin.apply, doubled(torch.sin)),
    "from-out": Case(Exp.apply, lambda x: (2 * x - x.detach()).exp()),
    "broadcast": Case(ScaledSin.apply, doubled(lambda x, s: s * (x + 0.5).sin()), _broadcasting),
    "opaque-elementwise": Case(NumpySin.apply, doubled(lambda x, s: s * x.sin()), _broadcasting),
    "vjp": Case(Project.apply, doubled(lambda x, w: x.sin() @ w), lambda r, c: [(r, c), (c, 2)]),
    "jvp": Case(RunningProduct.apply, doubled(lambda x, y: (x * y.cos()).cumsum(-1)), _broadcasting),
    "opaque": Case(NumpyRunningSin.apply, doubled(lambda x: x.sin().cumsum(-1))),
    "recompute": Case(Recomputed.apply, doubled(torch.sin)),
    "outputs": Case(lambda x: _first_less_last(SinAndCos.apply(x)), doubled(lambda x: x.sin() - x.cos())),
    "unused-output": Case(lambda x: SinAndCos.apply(x)[2], doubled(torch.cos)),
    "varargs": Case(Both.apply, doubled(lambda x, y: x * y.sin()), _broadcasting),
    "passed-twice": Case(lambda x: Both.apply(x, x), doubled(lambda x: x * x.sin())),
    "identity": Case(Identity.apply, doubled(lambda x: x)),
    "nested": Case(Nested.apply, doubled(torch.sin)),
    "written-vmap": Case(BatchedByHand.apply, doubled(lambda x: x.sin().flip(-1))),
    "written-vmap-in-torch": Case(BatchedInTorch.apply, doubled(lambda x: x.sin().flip(-1))),
}


def inputs_of(case, rows=2, columns=3, dtype=torch.float64, device="cpu"):
    return [0.7 * torch.randn(shape, dtype=dtype, device=device) for shape in case.shapes(rows, columns)]


def scalar(function):
    """A loss that is not linear in the function, and has a path around it."""
    return lambda *inputs: (function(*inputs) + 0.3).sin().real.sum() + inputs[0].cos().real.sum()


def gradients(loss, inputs):
    leaves = [x.clone().requires_grad_() for x in inputs]
    value = loss(*leaves)
    return value, torch.autograd.grad(value, leaves)
