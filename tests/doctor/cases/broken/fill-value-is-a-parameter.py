import torch
from torch import nn

torch.manual_seed(0)
level = nn.Parameter(torch.tensor(0.5))
net = nn.Linear(3, 1)
opt = torch.optim.SGD([level, *net.parameters()], lr=0.1)
for _ in range(5):
    padding = torch.full((8, 1), level.item())
    opt.zero_grad()
    net(torch.cat([torch.randn(8, 2), padding], 1)).square().mean().backward()
    opt.step()
