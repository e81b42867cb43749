import torch
from torch import nn

torch.manual_seed(0)
first, second = nn.Linear(4, 4), nn.Linear(4, 1)
probe = nn.Linear(4, 1)
opt = torch.optim.Adam(nn.ModuleList([first, second, probe]).parameters())
for x in torch.randn(5, 8, 4):
    hidden = first(x)
    for out in (probe(hidden), second(hidden.detach())):
        opt.zero_grad()
        out.square().mean().backward()
        opt.step()
