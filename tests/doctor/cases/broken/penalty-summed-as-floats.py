import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.1)


def sparsity(module):
    total = 0.0
    for p in module.parameters():
        total += p.abs().sum().item()
    return total


for _ in range(4):
    loss = model(torch.randn(8, 4)).square().mean()
    loss += 0.01 * sparsity(model)
    opt.zero_grad()
    loss.backward()
    opt.step()
