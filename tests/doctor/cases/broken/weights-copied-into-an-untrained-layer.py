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


hyper, target, head = nn.Linear(4, 4), nn.Linear(4, 1), nn.Linear(1, 1)


def loss():
    with torch.no_grad():
        target.weight.copy_(hyper(x[:1]))
    return F.mse_loss(head(target(x)), y)


fit([*hyper.parameters(), *head.parameters()], loss)
