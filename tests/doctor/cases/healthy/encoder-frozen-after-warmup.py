import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(1)
x = torch.randn(32, 4)
y = x.sum(1, keepdim=True)


def mlp(i=4, o=1):
    return nn.Sequential(nn.Linear(i, 8), nn.Tanh(), nn.Linear(8, o))


enc, head = mlp(4, 4), mlp()
oe, oh = torch.optim.Adam(enc.parameters()), torch.optim.Adam(head.parameters())
for i in range(30):
    if i == 3:
        enc.requires_grad_(False)
    oe.zero_grad()
    oh.zero_grad()
    F.mse_loss(head(enc(x)), y).backward()
    oe.step()
    oh.step()
