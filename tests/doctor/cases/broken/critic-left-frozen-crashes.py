import torch
import torch.nn as nn

torch.manual_seed(1)
x = torch.randn(32, 4)


def mlp(i=4, o=1):
    return nn.Sequential(nn.Linear(i, 8), nn.Tanh(), nn.Linear(8, o))


G, D = mlp(4, 4), mlp()
og, od = torch.optim.Adam(G.parameters()), torch.optim.Adam(D.parameters())
for _ in range(10):
    pass
    od.zero_grad()
    (D(G(x).detach()).mean() - D(x).mean()).backward()
    od.step()
    for p in D.parameters():
        p.requires_grad = False
    og.zero_grad()
    (-D(G(x)).mean()).backward()
    og.step()
