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


gate, exp = nn.Linear(4, 3), nn.Linear(4, 3)


def loss():
    p = gate(x).softmax(1)
    top, pick = p.max(1)
    f = torch.bincount(pick, minlength=3) / 32
    return F.mse_loss(top[:, None] * exp(x).gather(1, pick[:, None]), y) + 0.03 * (f * p.mean(0)).sum()


fit([*gate.parameters(), *exp.parameters()], loss)
