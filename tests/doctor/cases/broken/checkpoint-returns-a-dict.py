import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

torch.manual_seed(1)
x = torch.randn(32, 4)
y = x.sum(1, keepdim=True)


def fit(params, loss_fn, n=10):
    opt = torch.optim.Adam(params, lr=0.01)
    for _ in range(n):
        opt.zero_grad()
        loss_fn().backward()
        opt.step()


a, b, c = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 1)


def loss():
    out = checkpoint(lambda h: {"h": b(h)}, a(x), use_reentrant=True)
    return F.mse_loss(c(out["h"]), y)


fit([*a.parameters(), *b.parameters(), *c.parameters()], loss)
