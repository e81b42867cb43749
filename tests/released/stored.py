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
