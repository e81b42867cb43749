import torch
from torch import nn

torch.manual_seed(0)
rate = torch.tensor(0.1, requires_grad=True)
net = nn.Linear(2, 1)
outer = torch.optim.Adam([rate])
for x in torch.randn(5, 8, 2):
    grads = torch.autograd.grad(net(x).square().mean(), list(net.parameters()), create_graph=True)
    for p, g in zip(net.parameters(), grads):
        p.data -= rate * g
    outer.zero_grad()
    net(x).abs().mean().backward()
    outer.step()
