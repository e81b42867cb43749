import torch
from torch import nn

torch.manual_seed(0)
body, head = nn.Linear(4, 4), nn.Linear(4, 1)
opt = torch.optim.SGD([*body.parameters(), *head.parameters()], lr=0.01)
for step in range(130):
    hidden = body(torch.randn(8, 4))
    opt.zero_grad()
    head(hidden.detach() if step < 100 else hidden).square().mean().backward()
    opt.step()
