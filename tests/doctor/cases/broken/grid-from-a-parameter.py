import torch
from torch import nn

torch.manual_seed(0)
span = nn.Parameter(torch.tensor(2.0))
net = nn.Linear(1, 1)
opt = torch.optim.Adam([span, *net.parameters()])
for _ in range(5):
    grid = torch.linspace(0, span, 10)
    opt.zero_grad()
    net(grid[:, None]).square().mean().backward()
    opt.step()
