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
sigma = nn.Parameter(torch.tensor(1.0))


def loss():
    noise = (sigma * 0.1).detach() * torch.randn_like(x)
    return F.mse_loss(model(x + noise), y) / sigma**2 + sigma.abs().log()


fit([sigma, *model.parameters()], loss)
