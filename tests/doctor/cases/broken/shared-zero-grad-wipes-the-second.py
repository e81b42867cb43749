import torch
from torch import nn

torch.manual_seed(0)
model = nn.ModuleDict({"body": nn.Linear(4, 4), "head": nn.Linear(4, 1)})
first, second = (torch.optim.SGD(part.parameters(), lr=0.1) for part in model.values())
for _ in range(5):
    model["head"](model["body"](torch.randn(8, 4))).square().mean().backward()
    first.step()
    model.zero_grad()
    second.step()
