import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
opt = torch.optim.Adam(model.parameters())
for _ in range(4):
    x = torch.randn(8, 4, requires_grad=True)
    model(x).sum().backward()
    penalty = x.grad.square().sum()
    opt.zero_grad()
    (model(x).square().mean() + penalty).backward()
    opt.step()
