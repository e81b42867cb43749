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


model = mlp()


def loss():
    h = torch.tensor(model[0](x).tolist())
    return F.mse_loss(model[2](h), y) + 1e-3 * sum(p.pow(2).sum() for p in model.parameters())


fit(model.parameters(), loss)
