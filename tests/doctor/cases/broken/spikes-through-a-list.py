import torch
from torch import nn

torch.manual_seed(0)


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v):
        return (v > 0).float()

    @staticmethod
    def backward(ctx, grad):
        return grad


a, b = nn.Linear(4, 4), nn.Linear(4, 1)
opt = torch.optim.Adam([*a.parameters(), *b.parameters()])
for _ in range(5):
    spikes = [Spike.apply(a(x)).tolist() for x in torch.randn(3, 4)]
    opt.zero_grad()
    b(torch.tensor(spikes)).square().mean().backward()
    opt.step()
