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


heads = nn.ModuleList([nn.Linear(4, 1), nn.Linear(4, 1)])


def loss():
    losses = [F.mse_loss(h(x), y) for h in heads]
    print([each.item() for each in losses])
    return losses[0]


fit(heads.parameters(), loss)
