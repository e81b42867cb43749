import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(1)
x = torch.randn(32, 4)
y = x.sum(1, keepdim=True)
labels = (y[:, 0] > 0).long()


def mlp(i=4, o=1):
    return nn.Sequential(nn.Linear(i, 8), nn.Tanh(), nn.Linear(8, o))


def fit(params, loss_fn, n=10):
    opt = torch.optim.Adam(params, lr=0.01)
    for _ in range(n):
        opt.zero_grad()
        loss_fn().backward()
        opt.step()


model = mlp()


def loss():
    out = model(x)[:, 0]
    p = out.sigmoid().round()
    return F.binary_cross_entropy_with_logits(out, labels.float()) + (
        1 - 2 * (p * labels).sum() / (p.sum() + labels.sum())
    )


fit(model.parameters(), loss)
