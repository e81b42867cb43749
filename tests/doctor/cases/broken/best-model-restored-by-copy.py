import copy

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
best = copy.deepcopy(model)
for step in range(60):
    if step == 40:
        model = best
    opt.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    opt.step()
