"""Gradients of mutable objects are stable: in type, under compile, and when the object changes."""

from dataclasses import dataclass

import torch
from torch.testing import assert_close

import torchrules
from torchrules import Rule


class Gaussian:
    def __init__(self, sigma):
        self.sigma = sigma


def log_density(gaussian, x, y):
    return -0.5 * ((x - y) / gaussian.sigma) ** 2 - torch.log(gaussian.sigma)


@dataclass
class Linear:
    W: torch.Tensor
    b: torch.Tensor


def output_sum(layer, x):
    return (layer.W @ x + layer.b).sum()


gradient = torchrules.grad(log_density)(Gaussian(torch.tensor(0.5)), 0.2, 0.1)
assert type(gradient) is Gaussian
assert_close(gradient.sigma, torch.tensor(-1.92))
print(f"d/dsigma = {gradient.sigma:.2f}")

# Compiled whole, and once: new values need no new graph.
of_gaussian = torch.compile(torchrules.grad(log_density), fullgraph=True, backend="aot_eager")
of_layer = torch.compile(torchrules.grad(output_sum), fullgraph=True, backend="aot_eager")
gaussian = Gaussian(None)
for stance, sigma in [("default", 0.5), ("fail_on_recompile", 2.0)]:
    gaussian.sigma = torch.tensor(sigma)
    layer, x = Linear(torch.randn(2, 3), torch.randn(2)), torch.randn(3)
    with torch.compiler.set_stance(stance):
        assert_close(of_gaussian(gaussian, 0.2, 0.1).sigma, torch.tensor(0.01 / sigma**3 - 1 / sigma))
        gradient = of_layer(layer, x)
    assert type(gradient) is Linear
    assert_close((gradient.W, gradient.b), (x.expand(2, 3), torch.ones(2)))


class LogDensity(Rule):
    forward = staticmethod(log_density)

    @staticmethod
    def vjp(grad, gaussian, x, y):
        z = (x - y) / gaussian.sigma
        along_x = grad * z / gaussian.sigma
        return Gaussian(grad * (z * z - 1) / gaussian.sigma), -along_x, along_x


# The derivative sees the object as it was when `forward` ran.
sigma = torch.tensor(0.5, requires_grad=True)
gaussian = Gaussian(sigma)
value = LogDensity.apply(gaussian, 0.2, 0.1)
gaussian.sigma = torch.tensor(100.0)
value.backward()
assert_close(sigma.grad, torch.tensor(-1.92))
