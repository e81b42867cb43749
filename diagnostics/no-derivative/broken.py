import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
encoder, head = nn.Linear(4, 4), nn.Linear(4, 1)
optimizer = torch.optim.SGD([*encoder.parameters(), *head.parameters()], lr=0.1)
for x in torch.randn(4, 8, 4):
    hidden = F.one_hot(encoder(x).argmax(1), 4).float()
    optimizer.zero_grad()
    head(hidden).square().mean().backward()
    optimizer.step()
