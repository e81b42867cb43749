import pickle

import torch
from torch import nn

torch.manual_seed(0)
first, second = nn.Linear(4, 4), nn.Linear(4, 1)
opt = torch.optim.Adam([*first.parameters(), *second.parameters()])
for x in torch.randn(5, 8, 4):
    message = pickle.dumps(first(x))
    opt.zero_grad()
    second(pickle.loads(message)).square().mean().backward()
    opt.step()
