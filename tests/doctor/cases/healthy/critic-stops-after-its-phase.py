import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(1)
x = torch.randn(32, 4)
y = x.sum(1, keepdim=True)


def mlp(i=4, o=1):
    return nn.Sequential(nn.Linear(i, 8), nn.Tanh(), nn.Linear(8, o))


G, D = mlp(4, 4), mlp()
og, od = torch.optim.Adam(G.parameters()), torch.optim.Adam(D.parameters())
for i in range(40):
    out = G(x)
    og.zero_grad()
    F.mse_loss(out, x).backward()
    og.step()
    od.zero_grad()
    if i < 4:
        (D(out.detach()).mean() - D(x).mean()).backward()
    od.step()
