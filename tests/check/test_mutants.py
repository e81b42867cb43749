"""`check` must pass every correct rule, and catch every way of breaking one."""

import numpy as np
import pytest
import torch

import torchrules
from tests.check.rules import CASES, Cumsum, Line
from torchrules.testing import check


def one_element_off(x):
    wrong = x.cos()
    return torch.where(torch.arange(x.numel()).view(x.shape) == 12345, -wrong + 1, wrong)


def saves_an_intermediate(ctx, x):
    ctx.save_for_backward(x.abs())
    return x**3


def overwrites_input(ctx, x):
    ctx.save_for_backward(x.clone())
    return x.data.pow_(3).clone()


def saves_for_both(ctx, inputs, output):
    ctx.save_for_backward(*inputs)
    ctx.save_for_forward(*inputs)


def product_jvp(ctx, da, db):
    return da * ctx.saved_tensors[1] + ctx.saved_tensors[0] * db


def forgets_parameters(grad, f, x, out):
    return 0, torchrules.vjp(f, x)[1](grad * (1 - out**2))[0]


def wrong_needs(grad, a, b, needs):
    return grad @ b.mH if needs.b else 0, a.mH @ grad if needs.b else 0


def solve_without_adjoint(grad, out, lu, pivots):
    db = torch.linalg.lu_solve(lu, pivots, grad)
    return -db @ out.mH, db


def softmax_vjp(grad, out, dim):
    return out * (grad - (grad * out).sum(dim, keepdim=True))


def slope(ctx):
    return 3 * ctx.saved_tensors[0] ** 2


#: (case, the methods that replace the right ones, what the message must say)
MUTANTS = {
    "sign": ("sin", {"partials": lambda x: -x.cos()}, "sign"),
    "factor": ("sin", {"partials": lambda x: 2 * x.cos()}, "factor: it is 2 times"),
    "slight factor": ("sin", {"partials": lambda x: 1.001 * x.cos()}, "1.001 times"),
    "tiny factor": ("tiny", {"partials": lambda x: 2e-9 * x.cos()}, "2 times"),
    "other formula": ("sin", {"partials": lambda x: x.sin()}, "finite differences"),
    "out for x": ("sin", {"partials": lambda out: out.cos()}, "backward"),
    "zero": ("sin", {"partials": lambda: 0}, "zero"),
    "nan": ("sin", {"partials": lambda x: x.cos() * x.sqrt() / x.sqrt()}, "not finite"),
    "one of many": ("sin large", {"partials": one_element_off}, r"\[61, 145\]"),
    "extra conjugate": ("sin complex", {"partials": lambda x: x.cos().conj()}, "conjugate"),
    "narrow dtype": ("sin double", {"vjp": lambda grad, x: (grad * x.cos()).float()}, "dtype"),
    "changes input": ("sin", {"forward": lambda x: x.sin_()}, "changed `x` in place"),
    "changes grad": ("sin", {"vjp": lambda grad, x: grad.mul_(x.cos())}, "in place"),
    "graph break": ("sin", {"forward": lambda x: x.sin() if x.sum() < 1e9 else x}, "graph break"),
    "grad ignored": ("sin", {"vjp": lambda grad, x: x.cos()}, "`grad` is ignored"),
    "grad clipped": ("sin", {"vjp": lambda grad, x: grad.clamp(-1, 1) * x.cos()}, "backward"),
    "mask reversed": ("relu", {"partials": lambda x: x < 0}, "backward"),
    "undeclared surrogate": ("relu", {"forward": lambda x: x.round()}, "surrogate = True"),
    "swapped partials": ("divide", {"partials": lambda b, out: (-out / b, 1 / b)}, "swapped"),
    "second sign": ("divide", {"partials": lambda b, out: (1 / b, out / b)}, r"backward, b\): the sign"),
    "none": ("divide", {"partials": lambda b: (1 / b, None)}, "returned None for `b`"),
    "no transpose": ("matmul", {"vjp": lambda grad, a, b: (grad @ b, a.mT @ grad)}, r"backward +a "),
    "transposed": ("matmul", {"vjp": lambda grad, a, b: (b @ grad.mT, a.mT @ grad)}, "transposed"),
    "swapped": ("matmul", {"vjp": lambda grad, a, b: (a.mT @ grad, grad @ b.mT)}, "swapped"),
    "needs": ("matmul", {"vjp": wrong_needs}, "`needs`"),
    "shape": ("matmul", {"vjp": lambda grad, a, b: (grad[:2] @ b.mT, a.mT @ grad)}, "shape"),
    "no conjugate": ("matmul complex", {"vjp": lambda grad, a, b: (grad @ b.mT, a.mT @ grad)}, "conjugate"),
    "diagonal only": ("softmax", {"partials": lambda out: out * (1 - out)}, "not elementwise"),
    "option ignored": ("softmax", {"vjp": lambda grad, out: softmax_vjp(grad, out, -1)}, "backward"),
    "jvp alone wrong": ("softmax", {"vjp": softmax_vjp, "jvp": lambda tangent, out: out * tangent}, "jvp"),
    "jvp reversed": ("cumsum", {"jvp": lambda tangent: tangent.flip(0).cumsum(0).flip(0)}, "backward"),
    "vmap axis": ("cumsum", {"vmap": lambda in_dims, x: (Cumsum.apply(x), in_dims[0])}, "vmap"),
    "no adjoint": ("solve", {"vjp": solve_without_adjoint}, "backward"),
    "output forgotten": ("moments", {"vjp": lambda grad, x: 2 * x * grad[1] / x.numel()}, "backward"),
    "opaque": ("numpy", {"partials": lambda x: x}, "backward"),
    "undeclared numpy": ("numpy", {"forward": lambda x: torch.from_numpy(np.exp(x.numpy()))}, "opaque"),
    "surrogate mixes": (
        "quant",
        {"forward": lambda x, scale, *, qmax=7: (x / x.max()).round() + scale},
        "elementwise",
    ),
    "surrogate unclipped": (
        "quant reference",
        {"partials": lambda x, scale, out: (1, (out - x) / scale)},
        "reference",
    ),
    "surrogate disagrees": ("reverse", {"vjp": lambda grad: -grad, "jvp": lambda tangent: tangent}, "sign"),
    "surrogate ignores": (
        "quant reference",
        {"vjp": lambda grad, x, scale: (torch.ones_like(x), torch.ones_like(scale))},
        "ignored",
    ),
    "undeclared surrogate ignores": (
        "cube",
        {"forward": lambda ctx, x: x.round(), "backward": lambda ctx, grad: torch.ones_like(grad)},
        "ignored",
    ),
    "fields swapped": (
        "line",
        {"vjp": lambda grad, line, x: (Line(grad, grad * x), grad * line.slope)},
        "swapped",
    ),
    "tuple for object": (
        "line",
        {"vjp": lambda grad, line, x: ((grad * x, grad), grad * line.slope)},
        "type Line",
    ),
    "parameters": ("module", {"vjp": forgets_parameters}, r"f\.weight.*zero"),
    "function factor": ("cube", {"backward": lambda ctx, grad: slope(ctx) * grad / 3}, "0.3333 times"),
    "function ignores": ("cube", {"backward": lambda ctx, grad: slope(ctx)}, "ignored"),
    "function none": ("cube", {"backward": lambda ctx, grad: None}, "zero"),
    "function changes grad": (
        "cube",
        {"backward": lambda ctx, grad: grad.mul_(slope(ctx))},
        "`grad` is changed",
    ),
    "function changes input": ("cube", {"forward": overwrites_input}, "`x` is changed"),
    "function dtype": ("cube", {"backward": lambda ctx, grad: (slope(ctx) * grad).double()}, "dtype"),
    "function narrows": ("cube double", {"backward": lambda ctx, grad: (slope(ctx) * grad).float()}, "dtype"),
    "function detaches": (
        "cube",
        {"backward": lambda ctx, grad: slope(ctx).detach() * grad},
        "double_backward",
    ),
    "function intermediate": ("cube", {"forward": saves_an_intermediate}, "saved from inside forward"),
    "function conjugate": (
        "product",
        {"backward": lambda c, g: tuple(g * t for t in c.saved_tensors[::-1])},
        "conjugate",
    ),
    "forward over forward": (
        "product",
        {"setup_context": saves_for_both, "jvp": product_jvp},
        "jacfwd_jacfwd",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_original_passes(name):
    rule, inputs, keywords = CASES[name]
    assert "backward" in check(rule, *inputs(), **keywords).passed


@pytest.mark.parametrize("name", MUTANTS)
def test_mutant_is_caught(name):
    case, methods, message = MUTANTS[name]
    rule, inputs, keywords = CASES[case]
    mutant = type(rule)("Mutant", (rule,), {key: staticmethod(method) for key, method in methods.items()})
    with pytest.raises(AssertionError, match=message) as raised:
        check(mutant, *inputs(), **keywords)
    assert 'File "' not in str(raised.value)
