import torch
from torch import nn

torch.manual_seed(0)


def build():
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))


model = build()
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(2):
    for _ in range(5):
        opt.zero_grad()
        model(torch.randn(8, 4)).square().mean().backward()
        opt.step()
    model = build()
