import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for x in torch.randn(8, 8, 4):
    opt.zero_grad()
    model(x).square().mean().backward()
    opt.step()
    model.weight = nn.Parameter(model.weight.clamp(-0.3, 0.3))
