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


body, head = nn.Linear(4, 4), nn.Linear(4, 1)
opt = torch.optim.Adam([*body.parameters(), *head.parameters()])
for x in torch.randn(5, 8, 4):
    v = body(x)
    hidden = torch.where(Spike.apply(v).bool(), v, 0.0)
    opt.zero_grad()
    head(hidden).square().mean().backward()
    opt.step()
