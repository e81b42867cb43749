import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(1)
x = torch.randn(32, 4)
y = x.sum(1, keepdim=True)


def mlp(i=4, o=1):
    return nn.Sequential(nn.Linear(i, 8), nn.Tanh(), nn.Linear(8, o))


G, D = mlp(4, 4), mlp()
og = torch.optim.Adam(D.parameters())
od = torch.optim.Adam(D.parameters())
for _ in range(10):
    fake = G(torch.randn(32, 4))
    od.zero_grad()
    (F.softplus(-D(x)).mean() + F.softplus(D(fake.detach())).mean()).backward()
    od.step()
    G.zero_grad()
    og.zero_grad()
    F.softplus(-D(fake)).mean().backward()
    og.step()
