import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for x in torch.randn(5, 8, 4):
    hidden = model[0](x)
    hidden.retain_grad()
    opt.zero_grad()
    model[1:](hidden).square().mean().backward()
    print(hidden.grad.norm().item(), [p.grad is None for p in model.parameters()])
    opt.step()
