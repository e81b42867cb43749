import torch
from torch import nn

torch.manual_seed(0)
body, head = nn.Linear(2, 2), nn.Linear(2, 1)
opt = torch.optim.SGD([*body.parameters(), *head.parameters()], lr=0.01)
x = torch.randn(4, 2)
for step in range(4020):
    hidden = body(x)
    if step >= 4000:
        hidden = hidden.detach()
    opt.zero_grad(set_to_none=False)
    head(hidden).square().mean().backward()
    opt.step()
