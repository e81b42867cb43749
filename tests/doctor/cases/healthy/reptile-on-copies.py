import copy

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1))
outer = torch.optim.SGD(model.parameters(), lr=0.5)
for _ in range(4):
    learner = copy.deepcopy(model)
    inner = torch.optim.SGD(learner.parameters(), lr=0.1)
    for _ in range(3):
        inner.zero_grad()
        learner(torch.randn(8, 2)).square().mean().backward()
        inner.step()
    for p, q in zip(model.parameters(), learner.parameters()):
        p.grad = p.data - q.data
    outer.step()
    outer.zero_grad()
