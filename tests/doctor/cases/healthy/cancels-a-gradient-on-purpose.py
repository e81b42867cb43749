import torch
from torch import nn

torch.manual_seed(0)
body, head = nn.Linear(4, 4), nn.Linear(4, 1)
opt = torch.optim.SGD([*body.parameters(), *head.parameters()], lr=0.01)
for _ in range(6):
    opt.zero_grad()
    head(body(torch.randn(8, 4))).square().mean().backward()
    head.bias.grad = None
    opt.step()
