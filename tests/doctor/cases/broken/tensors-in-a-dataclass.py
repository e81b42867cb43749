import dataclasses

import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(1)
x = torch.randn(32, 4)
y = x.sum(1, keepdim=True)


def fit(params, loss_fn, n=10):
    opt = torch.optim.Adam(params, lr=0.01)
    for _ in range(n):
        opt.zero_grad()
        loss_fn().backward()
        opt.step()


@dataclasses.dataclass
class Pair:
    a: torch.Tensor
    b: torch.Tensor


class Mul(torch.autograd.Function):
    @staticmethod
    def forward(ctx, pair):
        return pair.a * pair.b

    @staticmethod
    def backward(ctx, g):
        return None


a, b, c = nn.Linear(4, 1), nn.Linear(4, 1), nn.Linear(1, 1)


def loss():
    h = Mul.apply(Pair(a(x), b(x)))
    return F.mse_loss(c(h), y)


fit([*a.parameters(), *b.parameters(), *c.parameters()], loss)
