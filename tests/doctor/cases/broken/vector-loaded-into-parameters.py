import torch
from torch import nn

torch.manual_seed(0)
net, maker = nn.Linear(2, 1), nn.Linear(3, 3)
opt = torch.optim.Adam(maker.parameters())
for x in torch.randn(5, 8, 2):
    nn.utils.vector_to_parameters(maker(torch.ones(3)), net.parameters())
    opt.zero_grad()
    net(x).square().mean().backward()
    opt.step()
