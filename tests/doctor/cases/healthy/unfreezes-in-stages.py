import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(20):
    model[0].requires_grad_(5 <= step < 10)
    opt.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    opt.step()
