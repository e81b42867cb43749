import torch
from torch import nn

torch.manual_seed(0)
body, head = nn.Linear(2, 4), nn.Linear(4, 1)
opt = torch.optim.SGD([*body.parameters(), *head.parameters()], lr=0.01)
for step in range(312):
    hidden = body(torch.randn(4, 2))
    if step >= 300:
        hidden = torch.floor(hidden * 4) / 4
    opt.zero_grad()
    (head(hidden) - 1).square().mean().backward()
    opt.step()
