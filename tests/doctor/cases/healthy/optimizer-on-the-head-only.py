import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 2))
opt = torch.optim.Adam(model[4].parameters())
for _ in range(5):
    opt.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    opt.step()
