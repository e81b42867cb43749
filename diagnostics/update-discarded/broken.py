import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
for _ in range(4):
    model.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    with torch.no_grad():
        for p in model.parameters():
            p = p - 0.1 * p.grad
