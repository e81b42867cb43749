import copy

import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(1)
x = torch.randn(32, 4)
y = x.sum(1, keepdim=True)


def mlp(i=4, o=1):
    return nn.Sequential(nn.Linear(i, 8), nn.Tanh(), nn.Linear(8, o))


def fit(params, loss_fn, n=10):
    opt = torch.optim.Adam(params, lr=0.01)
    for _ in range(n):
        opt.zero_grad()
        loss_fn().backward()
        opt.step()


online = mlp(4, 4)
target = copy.deepcopy(online)
net = nn.ModuleList([online, target])


def loss():
    with torch.no_grad():
        for p, q in zip(online.parameters(), target.parameters()):
            q.lerp_(p, 0.01)
        t = target(x + 0.1)
    return F.mse_loss(online(x), t) + 1e-4 * sum(p.pow(2).sum() for p in net.parameters())


fit(net.parameters(), loss)
