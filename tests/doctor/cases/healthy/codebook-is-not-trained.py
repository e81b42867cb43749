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


enc, dec = mlp(4, 2), mlp(2, 4)
book = torch.randn(6, 2)


def loss():
    z = enc(x)
    q = book[torch.cdist(z, book).argmin(1)]
    vq = F.mse_loss(q, z.detach()) + 0.25 * F.mse_loss(q.detach(), z)
    return F.mse_loss(dec(z + (q - z).detach()), x) + vq


fit([*enc.parameters(), *dec.parameters()], loss)
