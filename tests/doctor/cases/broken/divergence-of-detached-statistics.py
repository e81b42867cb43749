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


enc, dec = mlp(4, 4), mlp(2, 4)


def loss():
    mu, lv = enc(x).chunk(2, 1)
    z = mu + (lv / 2).exp() * torch.randn_like(mu)
    mu, lv = mu.detach(), lv.detach()
    return F.mse_loss(dec(z), x) - 0.5 * (1 + lv - mu**2 - lv.exp()).mean()


fit([*enc.parameters(), *dec.parameters()], loss)
