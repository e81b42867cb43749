"""Correct rules, each with inputs to check it at."""

import dataclasses

import numpy as np
import torch
from torch import nn
from torch.autograd import Function

import torchrules
from torchrules import Rule

EAGER = ["backward", "vmap", "jvp", "double backward", "hessian", "jacfwd(jacfwd)"]


class Sin(Rule):
    def forward(x):
        return x.sin()

    def partials(x):
        return x.cos()


class Log(Rule):
    def forward(x):
        return x.log()

    def partials(x):
        return 1 / x


class Tiny(Rule):
    def forward(x):
        return 1e-9 * x.sin()

    def partials(x):
        return 1e-9 * x.cos()


class Relu(Rule):
    def forward(x):
        return x.relu()

    def partials(x):
        return x > 0


class Divide(Rule):
    def forward(a, b):
        return a / b

    def partials(b, out):
        return 1 / b, -out / b


class Matmul(Rule):
    def forward(a, b):
        return a @ b

    def vjp(grad, a, b, needs):
        return grad @ b.mH if needs.a else None, a.mH @ grad if needs.b else None


class Softmax(Rule):
    def forward(x, *, dim=-1):
        return x.softmax(dim)

    def vjp(grad, out, dim):
        return out * (grad - (grad * out).sum(dim, keepdim=True))

    def jvp(tangent, out, dim):
        return out * (tangent - (tangent * out).sum(dim, keepdim=True))


class Cumsum(Rule):
    def forward(x):
        return x.cumsum(0)

    def jvp(tangent):
        return tangent.cumsum(0)

    def vmap(in_dims, x):
        return Cumsum.apply(x.movedim(in_dims[0], -1)), x.dim() - 1


class Solve(Rule):
    def forward(a, b):
        lu, pivots = torch.linalg.lu_factor(a)
        return torchrules.keep(torch.linalg.lu_solve(lu, pivots, b), lu=lu, pivots=pivots)

    def vjp(grad, out, lu, pivots):
        db = torch.linalg.lu_solve(lu, pivots, grad, adjoint=True)
        return {"a": -db @ out.mH, "b": db}


class Moments(Rule):
    def forward(x):
        return x.mean(), x.square().mean(), x.argmax()

    def vjp(grad, x):
        return (grad[0] + 2 * x * grad[1]) / x.numel()


class NumpyExp(Rule):
    @torchrules.opaque
    def forward(x):
        return torch.from_numpy(np.exp(x.numpy()))

    def partials(out):
        return out


class FakeQuant(Rule):
    surrogate = True

    def forward(x, scale, *, qmax=7):
        return (x / scale).clamp(-qmax, qmax).round() * scale

    def partials(x, scale, out, qmax):
        inside = (x / scale).abs() <= qmax
        return inside, (out - x * inside) / scale


def fake_quant_reference(x, scale, qmax=7):
    levels = (x / scale).clamp(-qmax, qmax)
    return (levels + (levels.round() - levels).detach()) * scale


class Reverse(Rule):
    surrogate = True

    def forward(x):
        return x

    def vjp(grad):
        return -grad


@dataclasses.dataclass
class Line:
    slope: torch.Tensor
    offset: torch.Tensor


class OnLine(Rule):
    def forward(line, x):
        return line.slope * x + line.offset

    def vjp(grad, line, x):
        return Line(grad * x, grad), grad * line.slope


class Call(Rule):
    def forward(f, x):
        return f(x).tanh()

    def vjp(grad, f, x, out):
        return torchrules.vjp(lambda f, x: f(x), f, x)[1](grad * (1 - out**2))


class Cube(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0] ** 2 * grad


class Product(Function):
    @staticmethod
    def forward(a, b):
        return a * b

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, grad):
        a, b = ctx.saved_tensors
        return grad * b.conj(), grad * a.conj()


def real(*shape):
    return torch.randn(shape)


def complex_(*shape):
    return torch.randn(shape, dtype=torch.complex64)


#: name -> (rule, inputs, keywords of check)
CASES = {
    "sin": (Sin, lambda: [real(3, 4)], {}),
    "sin double": (Sin, lambda: [real(3, 4).double()], {}),
    "sin complex": (Sin, lambda: [complex_(4)], {}),
    "sin large": (Sin, lambda: [real(200, 200)], {}),
    "tiny": (Tiny, lambda: [real(5)], {}),
    "relu": (Relu, lambda: [real(8)], {}),
    "divide": (Divide, lambda: [real(4), real(4).abs() + 1], {}),
    "matmul": (Matmul, lambda: [real(3, 3), real(3, 3)], {}),
    "matmul complex": (Matmul, lambda: [complex_(2, 3), complex_(3, 2)], {}),
    "softmax": (Softmax, lambda: [real(3, 3)], {"options": {"dim": 0}}),
    "cumsum": (Cumsum, lambda: [real(4, 2)], {}),
    "solve": (Solve, lambda: [real(3, 3) + 3 * torch.eye(3), real(3, 3)], {}),
    "moments": (Moments, lambda: [real(5)], {}),
    "numpy": (NumpyExp, lambda: [real(5)], {}),
    "quant": (FakeQuant, lambda: [real(9), torch.tensor(0.1)], {}),
    "quant reference": (FakeQuant, lambda: [real(9), torch.tensor(0.1)], {"reference": fake_quant_reference}),
    "reverse": (Reverse, lambda: [real(4)], {}),
    "line": (OnLine, lambda: [Line(real(4), real(4)), real(4)], {}),
    "module": (Call, lambda: [nn.Linear(3, 3), real(2, 3)], {}),
    "cube": (Cube, lambda: [real(5)], {}),
    "cube double": (Cube, lambda: [real(5).double()], {}),
    "product": (Product, lambda: [complex_(4), complex_(4)], {}),
}
