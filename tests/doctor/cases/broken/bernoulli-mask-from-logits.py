import torch
from torch import nn

torch.manual_seed(0)
logits = nn.Parameter(torch.zeros(4))
net = nn.Linear(4, 1)
opt = torch.optim.Adam([logits, *net.parameters()])
for x in torch.randn(5, 8, 4):
    mask = torch.bernoulli(logits.sigmoid())
    opt.zero_grad()
    net(x * mask).square().mean().backward()
    opt.step()
