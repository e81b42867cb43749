import copy

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
saved = copy.deepcopy(model.state_dict())
opt = torch.optim.SGD(model.parameters(), lr=0.1)
model.load_state_dict(saved, assign=True)
for _ in range(5):
    opt.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    opt.step()
