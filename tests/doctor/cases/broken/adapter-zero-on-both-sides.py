import torch
from torch import nn

torch.manual_seed(0)
base = nn.Linear(4, 4)
down = nn.Parameter(torch.zeros(4, 2))
up = nn.Parameter(torch.zeros(2, 4))
opt = torch.optim.Adam([down, up, base.bias])
for _ in range(5):
    x = torch.randn(8, 4)
    opt.zero_grad()
    (base(x) + x @ down @ up).square().mean().backward()
    opt.step()
