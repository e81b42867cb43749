import torch
from torch import nn

torch.manual_seed(0)
body, head, extra = nn.Linear(4, 4), nn.Linear(4, 1), nn.Linear(4, 1)
opt = torch.optim.Adam(nn.ModuleList([body, head, extra]).parameters())
for step in range(28):
    hidden = body(torch.randn(8, 4))
    side = extra(hidden).square().mean()
    loss = head(hidden).square().mean() * (1 + side.item())
    opt.zero_grad()
    (loss + side if step % 10 == 0 else loss).backward()
    opt.step()
