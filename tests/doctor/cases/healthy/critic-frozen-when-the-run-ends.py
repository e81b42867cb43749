import torch
import torch.nn as nn

torch.manual_seed(1)
x = torch.randn(32, 4)


def mlp(i=4, o=1):
    return nn.Sequential(nn.Linear(i, 8), nn.Tanh(), nn.Linear(8, o))


G, D = mlp(4, 4), mlp()
og, od = torch.optim.Adam(G.parameters()), torch.optim.Adam(D.parameters())
for i in range(130):
    D.requires_grad_(True)
    for _k in range(5 if i % 7 else 1):
        od.zero_grad()
        (D(G(x).detach()).mean() - D(x).mean()).backward()
        od.step()
    D.requires_grad_(False)
    og.zero_grad()
    (-D(G(x)).mean()).backward()
    og.step()
