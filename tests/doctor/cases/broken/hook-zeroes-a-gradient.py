import torch
from torch import nn

torch.manual_seed(0)
trunk, main, extra = nn.Linear(4, 4), nn.Linear(4, 1), nn.Linear(4, 1)
opt = torch.optim.Adam(nn.ModuleList([trunk, main, extra]).parameters())
extra.weight.register_hook(lambda grad: grad * (grad.abs() > 1e3))
for _ in range(5):
    hidden = trunk(torch.randn(8, 4))
    opt.zero_grad()
    (main(hidden) + extra(hidden)).square().mean().backward()
    opt.step()
