import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
model[0].requires_grad_(False)
opt = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)
for step in range(60):
    if step == 40:
        model[0].requires_grad_(True)
    opt.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    opt.step()
