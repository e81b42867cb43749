"""Where careless finite differences raise a false alarm, or miss a mistake."""

import functools

import pytest
import torch

from tests.check.rules import EAGER, Divide, Log, NumpyExp, Relu, Sin
from torchrules import Rule
from torchrules.testing import check


class InSingle(Rule):
    def forward(x):
        return x.float().sin().to(x.dtype)

    def partials(x):
        return x.cos()


class SingleOnly(Rule):
    def forward(x):
        return (x @ torch.ones(3, 2)).tanh()

    def vjp(grad, out):
        return (grad * (1 - out**2)) @ torch.ones(2, 3)


class SquareRoot(Rule):
    """Defined for symmetric matrices alone."""

    def forward(a):
        values, vectors = torch.linalg.eigh(a)
        return vectors * values.sqrt() @ vectors.mT

    def jvp(tangent, out):
        eye = torch.eye(len(out), dtype=out.dtype)
        system = torch.kron(out.contiguous(), eye) + torch.kron(eye, out.contiguous())
        return (torch.linalg.inv(system) @ tangent.flatten()).view_as(out)


class Masked(Rule):
    nondifferentiable = ("mask",)

    def forward(x, mask):
        return x * mask

    def partials(mask):
        return mask, None


class ByAutograd(Rule):
    derivative = "autograd"

    def forward(x):
        return x.sin()


def positive_definite():
    root = torch.randn(3, 3)
    return root @ root.mT + torch.eye(3)


class One(Rule):
    def forward(x):
        return x.sin() ** 2 + x.cos() ** 2

    def partials(x):
        return (2 * x).sin() - 2 * x.sin() * x.cos()


#: Right rules at points where careless finite differences go wrong.
AWKWARD = {
    "tiny inputs": (Log, lambda: [torch.rand(5) * 1e-8 + 1e-9]),
    "huge inputs": (Log, lambda: [torch.rand(5) * 1e8 + 1e7]),
    "mixed scales": (Log, lambda: [10 ** torch.linspace(-6, 6, 9) * (1 + torch.rand(9))]),
    "fast oscillation": (Sin, lambda: [torch.randn(5) * 1e3]),
    "zeros": (Sin, lambda: [torch.zeros(3)]),
    "scalar": (Sin, lambda: [torch.randn(())]),
    "half": (Sin, lambda: [torch.randn(4).half()]),
    "not contiguous": (Sin, lambda: [torch.randn(3, 4).mT]),
    "expanded": (Sin, lambda: [torch.randn(3).expand(2, 3)]),
    "empty": (Sin, lambda: [torch.randn(0, 3)]),
    "steep": (NumpyExp, lambda: [torch.randn(6) * 15]),
    "near a pole": (Divide, lambda: [torch.randn(50), torch.randn(50)]),
    "broadcast": (Divide, lambda: [torch.randn(3, 1), torch.rand(4) + 1]),
    "number": (Divide, lambda: [torch.randn(3), 2.0]),
    "mixed dtypes": (Divide, lambda: [torch.randn(3, dtype=torch.complex64), torch.rand(3).double() + 1]),
    "single inside": (InSingle, lambda: [torch.randn(5)]),
    "single only": (SingleOnly, lambda: [torch.randn(3) / 2]),
    "symmetric": (SquareRoot, lambda: [positive_definite()]),
    "constant input": (Masked, lambda: [torch.randn(3), torch.rand(3)]),
    "autograd": (ByAutograd, lambda: [torch.randn(3)]),
    "constant": (One, lambda: [torch.randn(6).double()]),
    "many kinks": (Relu, lambda: [torch.randn(20_000)]),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_no_false_alarm(name):
    rule, inputs = AWKWARD[name]
    for seed in range(3):
        torch.manual_seed(seed)
        assert "jvp" in check(rule, *inputs(), modes=EAGER).passed


# Scaling forward leaves these four right.
@pytest.mark.parametrize(
    "name", [name for name in AWKWARD if name not in ("empty", "autograd", "constant", "steep")]
)
def test_no_blind_spot(name):
    rule, inputs = AWKWARD[name]

    class Scaled(rule):
        forward = functools.wraps(rule.forward)(lambda *args: 1.2 * rule.forward(*args))

    with pytest.raises(AssertionError, match="finite differences"):
        check(Scaled, *inputs(), modes="backward")
