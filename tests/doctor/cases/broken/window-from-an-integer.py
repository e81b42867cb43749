import torch
from torch import nn

torch.manual_seed(0)
width = nn.Parameter(torch.tensor(3.2))
net = nn.Linear(6, 6)
opt = torch.optim.SGD([width, *net.parameters()], lr=0.1)
for _ in range(5):
    size = int(width)
    opt.zero_grad()
    net(torch.randn(8, 6))[:, :size].square().mean().backward()
    opt.step()
