"""Eight everyday derivatives. Each formula is written once, then wrapped as a Rule and as raw PyTorch."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import scipy.special
import torch
from torch.autograd import Function

from torchrules import Rule, opaque

WAYS = ("Rule", "Function, all rules by hand", "classic Function", "custom_op")


@dataclass
class Case:
    name: str
    inputs: Callable
    #: Plain torch that shares no formula with the rest.
    reference: Callable
    forward: Callable
    #: (grad, xs, out) to the gradients.
    vjp: Callable
    #: (tangents, xs, out) to the tangent. Only the hand-written Function is given this.
    jvp: Callable
    is_opaque: bool = False
    around: Callable = lambda op, *inputs: op(*inputs)

    def __post_init__(self):
        self.ops = dict(
            zip(WAYS, (build(self) for build in (as_rule, as_complete, as_classic, as_custom_op)))
        )

    def call(self, way):
        return functools.partial(self.around, self.ops[way])


def as_rule(case):
    def forward(*xs):
        return case.forward(*xs)

    members = {
        "forward": opaque(forward) if case.is_opaque else forward,
        "output_like": lambda *xs: torch.empty_like(xs[0]),
        "vjp": lambda grad, xs, out: case.vjp(grad, xs, out),
    }
    return type(case.name, (Rule,), members).apply


def save(ctx, inputs, output):
    ctx.save_for_backward(*inputs, output)


def backward_of(case):
    def backward(ctx, grad):
        *xs, out = ctx.saved_tensors
        return tuple(g.sum_to_size(x.shape) for g, x in zip(case.vjp(grad, xs, out), xs))

    return backward


def as_classic(case):
    class Classic(Function):
        backward = staticmethod(backward_of(case))

        @staticmethod
        def forward(ctx, *xs):
            out = case.forward(*(x.detach() for x in xs))
            save(ctx, xs, out)
            return out

    return lambda *xs: Classic.apply(*xs)


def as_complete(case):
    class Complete(Function):
        backward = staticmethod(backward_of(case))

        @staticmethod
        def forward(*xs):
            return case.forward(*(x.detach() for x in xs))

        @staticmethod
        def setup_context(ctx, inputs, output):
            save(ctx, inputs, output)
            ctx.save_for_forward(*inputs, output)

        @staticmethod
        def jvp(ctx, *tangents):
            *xs, out = ctx.saved_tensors
            return case.jvp(tangents, xs, out)

        @staticmethod
        def vmap(info, in_dims, *xs):
            examples = (
                [x if dim is None else x.select(dim, at) for x, dim in zip(xs, in_dims)]
                for at in range(info.batch_size)
            )
            return torch.stack([Complete.apply(*example) for example in examples]), 0

    return lambda *xs: Complete.apply(*xs)


def as_custom_op(case):
    schema = f"({', '.join(f'Tensor x{at}' for at in range(len(case.inputs())))}) -> Tensor"
    op = torch.library.custom_op(
        f"everyday::{case.name}",
        lambda *xs: case.forward(*(x.detach() for x in xs)),
        mutates_args=(),
        schema=schema,
    )
    op.register_fake(lambda *xs: torch.empty_like(xs[0]))
    op.register_autograd(backward_of(case), setup_context=save)
    return op


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def elementwise(name, inputs, reference, forward, partials, **more):
    def vjp(grad, xs, out):
        return tuple(grad * partial.conj() for partial in partials(*xs, out))

    def jvp(tangents, xs, out):
        return sum(tangent * partial for tangent, partial in zip(tangents, partials(*xs, out)))

    return Case(name, inputs, reference, forward, vjp, jvp, **more)


def self_adjoint(name, inputs, reference, forward, linear):
    return Case(
        name,
        inputs,
        reference,
        forward,
        lambda g, xs, out: (linear(g, out),),
        lambda t, xs, out: linear(t[0], out),
    )


def quantised(x, scale):
    clamped = (x / scale).clamp(-4, 3)
    return (clamped + (clamped.round() - clamped).detach()) * scale


def quantiser_partials(x, scale, out):
    inside = (x / scale >= -4) & (x / scale <= 3)
    return inside.to(x.dtype), (out - x * inside) / scale


def erf_series(x):
    return (
        sum((-1) ** n * x ** (2 * n + 1) / float(math.factorial(n) * (2 * n + 1)) for n in range(30))
        * 2
        / math.sqrt(math.pi)
    )


def iterate(x, weight, stop_early=False):
    z = torch.zeros_like(x)
    for _ in range(40):
        z, before = (weight @ z + x).tanh(), z
        if stop_early and (z - before).abs().max() < 1e-15:
            break
    return z


def fixed_point_response(weight, z):
    slope = 1 - z * z
    return torch.linalg.inv(torch.eye(3) - slope[:, None] * weight) * slope


def fixed_point_vjp(grad, xs, out):
    to_x = grad @ fixed_point_response(xs[1], out)
    return to_x, to_x[:, None] * out


def matrix_root(a):
    values, vectors = torch.linalg.eigh(a)
    return (vectors * values.sqrt()) @ vectors.mT


def newton_schulz(a):
    root, inverse = a / 16, torch.eye(3, dtype=a.dtype)
    for _ in range(14):
        step = (3 * torch.eye(3) - inverse @ root) / 2
        root, inverse = root @ step, step @ inverse
    return 4 * root


def sylvester(seed, root):
    eye = torch.eye(3, dtype=root.dtype)
    system = torch.einsum("ik,jl->ijkl", root, eye) + torch.einsum("ik,lj->ijkl", eye, root)
    return (torch.linalg.inv(system.reshape(9, 9)) @ seed.reshape(9)).reshape(3, 3)


def sparsemax(x):
    thresholds = (x.sort(descending=True).values.cumsum(0) - 1) / torch.arange(1, 6)
    return (x - thresholds.max()).clamp(min=0)


def centred_on(support, values):
    return support * (values - (values * support).sum() / support.sum())


def sparsemax_by_support(x):
    support = (x - x[:, None]).relu().sum(1) < 1
    return centred_on(support, x) + support.to(x.dtype) / support.sum()


def through_complex(op, x):
    z = op(torch.complex(x[0], x[1]))
    return torch.stack([z.real, z.imag])


def ridge(op, m):
    return op(m @ m.mT + torch.eye(3))


ROOT = self_adjoint(
    "matrix_root",
    lambda: (0.7 * randn(3, 1),),
    functools.partial(ridge, newton_schulz),
    matrix_root,
    sylvester,
)
ROOT.around = ridge

CASES = [
    elementwise(
        "fake_quantise",
        lambda: (randn(2, 3), 0.3 + 0.02 * randn(2, 1)),
        quantised,
        lambda x, s: (x / s).clamp(-4, 3).round() * s,
        quantiser_partials,
    ),
    elementwise(
        "scipy_erf",
        lambda: (0.5 * randn(3),),
        erf_series,
        lambda x: torch.as_tensor(scipy.special.erf(x.numpy())),
        lambda x, out: (2 / math.sqrt(math.pi) * (-x * x).exp(),),
        is_opaque=True,
    ),
    elementwise(
        "log1pexp",
        lambda: (torch.tensor([-30.0, 0.0, 30.0], dtype=torch.float64),),
        lambda x: (1 + x.exp()).log(),
        lambda x: x.relu() + (-x.abs()).exp().log1p(),
        lambda x, out: (x.sigmoid(),),
    ),
    elementwise(
        "complex_z_exp_z",
        lambda: (0.5 * randn(2, 3),),
        functools.partial(through_complex, lambda z: z * z.exp()),
        lambda z: z * z.exp(),
        lambda z, out: (z.exp() + out,),
        around=through_complex,
    ),
    Case(
        "fixed_point",
        lambda: (randn(3), 0.1 * randn(3, 3)),
        iterate,
        functools.partial(iterate, stop_early=True),
        fixed_point_vjp,
        lambda t, xs, out: fixed_point_response(xs[1], out) @ (t[0] + t[1] @ out),
        is_opaque=True,
    ),
    ROOT,
    self_adjoint(
        "reversal", lambda: (randn(3),), lambda x: 2 * x.detach() - x, torch.clone, lambda seed, out: -seed
    ),
    self_adjoint(
        "sparsemax",
        lambda: (0.6 * randn(5),),
        sparsemax_by_support,
        sparsemax,
        lambda seed, out: centred_on(out > 0, seed),
    ),
]
