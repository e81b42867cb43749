"""The same straight-through rounding, written three ways."""

import pytest
import torch

from torchrules import Rule


class RoundRule(Rule):
    surrogate = True

    @staticmethod
    def forward(x):
        return x.round()

    @staticmethod
    def partials(x):
        return 1


class Classic(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return grad


class Modern(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x.round()

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, grad):
        return grad


class WithJvp(Modern):
    @staticmethod
    def jvp(ctx, tangent):
        return tangent


def bypassing(rule):
    context = [None] if rule is Classic else []
    return lambda x: rule.forward(*context, x).sum()


each_kind = pytest.mark.parametrize("rule", [RoundRule, Classic, Modern])
