import torch
from torch import nn

torch.manual_seed(0)
embed = nn.Linear(3, 2)
opt = torch.optim.SGD(embed.parameters(), lr=0.001)
for step in range(160):
    a, b = torch.randn(4, 3), torch.randn(4, 3)
    if step == 150:
        b[0] = a[0]
    distance = (embed(a) - embed(b)).square().sum(1).sqrt()
    opt.zero_grad()
    (distance - 1).square().mean().backward()
    opt.step()
