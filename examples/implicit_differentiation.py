"""Train through a fixed point `z = f(z, x)` without keeping the iterations. `f` is a module or a closure."""

import torch
from torch import nn
from torch.testing import assert_close

import torchrules
from torchrules import Rule


class FixedPoint(Rule):
    @staticmethod
    @torchrules.opaque  # How long it loops depends on the values.
    def forward(f, x, *, tolerance=1e-10, steps=60):
        z = torch.zeros_like(x)
        for _ in range(steps):
            z, previous = f(z, x), z
            if (z - previous).abs().max() < tolerance:
                break
        return z

    @staticmethod
    def output_like(f, x, *, tolerance=1e-10, steps=60):
        return torch.empty_like(x)

    @staticmethod
    def vjp(grad, f, x, out, steps):
        # The adjoint u is a fixed point too: u = grad + u df/dz.
        _, along_z = torchrules.vjp(lambda z: f(z, x), out)
        u = grad
        for _ in range(steps):
            u = grad + along_z(u)[0]
        _, pullback = torchrules.vjp(lambda f, x: f(out, x), f, x)
        return pullback(u)


class Cell(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.linear = nn.Linear(size, size, dtype=torch.float64)

    def forward(self, z, x):
        return torch.tanh(0.3 * self.linear(z) + x)


def closure_over(weight):
    return lambda z, x: torch.tanh(0.3 * z @ weight + x)


def unrolled(f, x):
    z = torch.zeros_like(x)
    for _ in range(60):
        z = f(z, x)
    return z


torch.manual_seed(0)
x = torch.randn(16, 4, dtype=torch.float64)
target = unrolled(closure_over(torch.eye(4, dtype=torch.float64)), x)
cell, weight = Cell(4), torch.zeros(4, 4, dtype=torch.float64, requires_grad=True)

for name, f, parameters in [
    ("module", cell, [*cell.parameters()]),
    ("closure", closure_over(weight), [weight]),
]:
    implicit, explicit = (
        torch.autograd.grad(solve(f, x).sum(), parameters) for solve in (FixedPoint.apply, unrolled)
    )
    assert_close(implicit, explicit)

    optimizer, losses = torch.optim.Adam(parameters, lr=0.1), []
    for _ in range(40):
        optimizer.zero_grad()
        loss = (FixedPoint.apply(f, x) - target).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 10
    print(f"{name}: the loss fell from {losses[0]:.1e} to {losses[-1]:.1e}")
