import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
body, head = nn.Linear(4, 4), nn.Linear(4, 1)
opt = torch.optim.SGD([*body.parameters(), *head.parameters()], lr=0.01)
for step in range(60):
    offset = 100 if step >= 40 else 0
    hidden = F.hardtanh(body(torch.randn(8, 4)) + offset)
    opt.zero_grad()
    (head(hidden) - 3).square().mean().backward()
    opt.step()
