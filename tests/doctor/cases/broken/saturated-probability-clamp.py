import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for x in torch.randn(6, 8, 4):
    p = (model(x).sigmoid() * 255).clamp(0, 1)
    opt.zero_grad()
    (p - 0.5).square().mean().backward()
    opt.step()
