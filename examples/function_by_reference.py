"""A rule that takes a function. It is the function that counts, not the name it goes by."""

import torch
from torch.testing import assert_close

import torchrules
from torchrules import Rule


class SumOf(Rule):
    @staticmethod
    def forward(f, arr):
        return f(arr).sum()

    @staticmethod
    def vjp(grad, f, arr):
        values, pullback = torchrules.vjp(lambda f, arr: f(arr), f, arr)
        return pullback(grad.expand_as(values))


class SumOfByAutograd(Rule):
    """The fallback: write no derivative, and have `forward` differentiated."""

    derivative = "autograd"

    @staticmethod
    def forward(f, arr):
        return f(arr).sum()


def identity(x):
    return x


root = torch.sqrt
arr = torch.ones(5, 5)

for rule in (SumOf, SumOfByAutograd):
    for f, slope in [(root, 0.5), (identity, 1.0)]:
        gradient = torchrules.grad(rule.apply, argnums=1)(f, arr)
        assert_close(gradient, torch.full((5, 5), slope))
        print(f"{rule.__name__} of {f.__name__}: {gradient[0, 0]} everywhere")
    print(torchrules.explain(rule, root, arr))
