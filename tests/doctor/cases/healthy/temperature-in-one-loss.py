import torch
import torch.nn as nn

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


model = mlp(4, 2)
la = nn.Parameter(torch.zeros(()))


def loss():
    lp = model(x).log_softmax(1)
    ent = -(lp.exp() * lp).sum(1)
    return -(lp[:, 0] * y[:, 0] + la.exp().item() * ent).mean() + la.exp() * (ent.mean().item() - 0.3)


fit([la, *model.parameters()], loss)
