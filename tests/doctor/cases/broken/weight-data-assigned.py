import torch
from torch import nn

torch.manual_seed(0)
layer = nn.Linear(4, 3)
delta = torch.zeros(3, 4, requires_grad=True)
base = layer.weight.detach().clone()
opt = torch.optim.Adam([delta, layer.bias])
for _ in range(5):
    layer.weight.data = base + delta
    opt.zero_grad()
    layer(torch.randn(8, 4)).square().mean().backward()
    opt.step()
