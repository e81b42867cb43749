import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(1)
x = torch.randn(32, 4)


def mlp(i=4, o=1):
    return nn.Sequential(nn.Linear(i, 8), nn.Tanh(), nn.Linear(8, o))


G, D = mlp(4, 4), mlp()
og, od = torch.optim.Adam(G.parameters()), torch.optim.Adam(D.parameters())
for _ in range(40):
    G.requires_grad_(False)
    D.requires_grad_(True)
    od.zero_grad()
    (F.softplus(-D(x)).mean() + F.softplus(D(G(torch.randn(32, 4)))).mean()).backward()
    od.step()
    G.requires_grad_(True)
    D.requires_grad_(False)
    og.zero_grad()
    F.softplus(-D(G(torch.randn(32, 4)))).mean().backward()
    og.step()
