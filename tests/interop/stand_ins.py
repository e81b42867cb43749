"""Rules to put in place of ops."""

import torch

from torchrules import Rule


class RoundSTE(Rule):
    surrogate = True

    def forward(x):
        return torch.round(x)

    def partials(x):
        return 1


def marked(factor):
    """An identity whose gradient tells which rule ran."""

    class Marked(Rule):
        surrogate = True

        def forward(x):
            return x.clone()

        def partials(x):
            return factor

    return Marked


class TwiceRound(Rule):
    """Its value differs from the op's, so a recomputation without it shows."""

    surrogate = True

    def forward(x):
        return 2 * torch.round(x)

    def partials(x):
        return 3


def slope(f, x=None):
    x = (torch.tensor([0.7, 1.2]) if x is None else x).clone().requires_grad_()
    return torch.autograd.grad(f(x * 1).sum(), x)[0].tolist()
