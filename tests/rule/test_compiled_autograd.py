"""Compiled autograd runs each call's own derivative, however alike the graphs are."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.interop.functions import Cube
from tests.rule.helpers import recomputed, rule_with
from torchrules import RuleError, from_function, keep, opaque

SCALED = rule_with(lambda x, *, k: x * 1, partials=lambda x, k: k * x)
KEEPING = rule_with(lambda x, *, k: keep(x * 1, s=k * x), vjp=lambda grad, s: grad * s)
BY_NUMBER = rule_with(lambda x, *, k: keep(x * 1, s=float(k)), vjp=lambda grad, x, s: grad * s * x)
PUSHED = rule_with(lambda x, *, k: x * 1, jvp=lambda tangent, x, k: tangent * k * x)
OPAQUE = rule_with(
    lambda x, *, k: x * 1,
    vjp=opaque(lambda grad, x, k: torch.from_numpy(np.multiply(grad.numpy(), k * x.numpy()))),
)
RECOMPUTED = rule_with(lambda f, x: f(x), vjp=recomputed)

#: The slope of each is `k * x`.
CALLS = {
    "an option": lambda x, k: SCALED.apply(x, k=k),
    "a residual": lambda x, k: KEEPING.apply(x, k=k),
    "a number": lambda x, k: BY_NUMBER.apply(x, k=k),
    "only jvp": lambda x, k: PUSHED.apply(x, k=k),
    "opaque": lambda x, k: OPAQUE.apply(x, k=k),
    "a closure": lambda x, k: RECOMPUTED.apply(lambda x: k * x**2 / 2, x),
}


def backward(out, backend):
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend=backend)):
        out.sum().backward()


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("name", CALLS)
def test_each_pass_uses_its_own_call(name, backend):
    for k in (2.0, 3.0, 2.0, 5.0):
        x = torch.randn(3, requires_grad=True)
        backward(CALLS[name](x, k) + CALLS[name](x, 1.0), backend)
        assert_close(x.grad, (k + 1) * x)


def test_a_module_and_a_converted_function():
    net = nn.Sequential(nn.Linear(3, 3), nn.Tanh())
    for _ in range(3):
        x = torch.randn(3, requires_grad=True)
        expected = torch.autograd.grad((net(x) ** 3).sum(), (x, *net.parameters()))
        net.zero_grad()
        backward(from_function(Cube).apply(RECOMPUTED.apply(net, x)), "aot_eager")
        assert_close([each.grad for each in (x, *net.parameters())], list(expected))


@pytest.mark.parametrize(
    ("members", "message"),
    [({"vjp": lambda grad: grad.mul_(2)}, "in place"), ({"jvp": lambda tangent: tangent**2}, "linear")],
)
def test_a_mistake_is_still_refused(members, message):
    with pytest.raises(RuleError, match=message):
        backward(rule_with(**members).apply(torch.ones(3, requires_grad=True)) * 2, "aot_eager")
