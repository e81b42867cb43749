import torch
from torch import nn

torch.manual_seed(0)
encoder, head = nn.Linear(4, 4), nn.Linear(4, 1)
optimizer = torch.optim.SGD([*encoder.parameters(), *head.parameters()], lr=0.1)
for x in torch.randn(4, 8, 4):
    level = encoder(x)
    hidden = torch.where(level > 0, level.sqrt(), 0.0)
    optimizer.zero_grad()
    head(hidden).square().mean().backward()
    optimizer.step()
