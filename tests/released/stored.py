"""The classes that the stored files name. They must keep these names, in this module."""

from dataclasses import dataclass

import torch

from torchrules import Rule


class Scale(Rule):
    surrogate = True

    def forward(x, *, slope):
        return x * 1

    def partials(slope):
        return slope


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return -grad


@dataclass
class Line:
    slope: torch.Tensor
    label: str

    def at(self, x):
        return self.slope * x


class Evaluate(Rule):
    surrogate = True

    def forward(line, x, *, f):
        return f(line.at(x))

    def vjp(grad, line, x):
        return Line(2 * grad * x, line.label), 2 * grad * line.slope


def halve(x, by=2):
    return x / by


class Several(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor, index = factor, x.argmax()
        ctx.mark_non_differentiable(index)
        return x.round(), index

    @staticmethod
    def backward(ctx, grad, _):
        return ctx.factor * grad, None
