import torch
import torch.nn as nn

torch.manual_seed(1)
x = torch.randn(32, 4)


def mlp(i=4, o=1):
    return nn.Sequential(nn.Linear(i, 8), nn.Tanh(), nn.Linear(8, o))


G, D = mlp(4, 4), mlp()
og, od = torch.optim.Adam(G.parameters()), torch.optim.Adam(D.parameters())
for _ in range(10):
    D.requires_grad_(True)
    fake = G(x)
    (D(fake.detach()).mean() - D(x).mean()).backward()
    od.step()
    od.zero_grad()
    D.requires_grad_(False)
    (-D(fake.detach()).mean()).backward()
    og.step()
    og.zero_grad()
