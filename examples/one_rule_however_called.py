"""A rule gives the same gradient however it is called: directly, mapped, broadcast, vmapped, compiled."""

import torch
from torch.testing import assert_close

from torchrules import Rule


class FlatSquare(Rule):
    """`x * x`, with a derivative of zero: any route that dropped the rule would give `2 * x`."""

    surrogate = True

    @staticmethod
    def forward(x):
        return x * x

    @staticmethod
    def partials():
        return 0


class Tanh(Rule):
    @staticmethod
    def forward(x):
        return torch.tanh(x)

    @staticmethod
    def partials(out):
        return 1 - out * out  # The holomorphic derivative. Reverse mode conjugates it for you.


def derivatives(apply, x):
    """The elementwise derivative of `apply` at the vector `x`, by each route."""
    routes = {
        "directly": apply,
        "mapped": lambda x: torch.stack([apply(element) for element in x]),
        "broadcast": lambda x: apply(x.expand(4, -1)).mean(0),
        "vmapped": torch.vmap(apply),
        "compiled": torch.compile(apply, fullgraph=True, backend="aot_eager"),
    }
    ones = torch.ones_like(x)
    for name, route in routes.items():
        leaf = x.clone().requires_grad_()
        yield name, torch.autograd.grad(route(leaf), leaf, ones)[0].conj()
    yield "in forward mode", torch.func.jvp(apply, (x,), (ones,))[1]


x = torch.tensor([1.0, 2.0, 3.0])
z = torch.tensor([0.3 + 0.4j, -1.0 + 0.2j])
for rule, point, expected in [(FlatSquare, x, torch.zeros(3)), (Tanh, z, torch.cosh(z) ** -2)]:
    for route, derivative in derivatives(rule.apply, point):
        assert_close(derivative, expected)
        print(f"{rule.__name__} {route}: {derivative.resolve_conj()}")
