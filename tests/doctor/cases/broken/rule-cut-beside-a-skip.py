import torch
from torch import nn

torch.manual_seed(0)


class Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return (x > 0).float()

    @staticmethod
    def backward(ctx, grad):
        return grad


body, head = nn.Linear(4, 4), nn.Linear(4, 1)
opt = torch.optim.SGD([*body.parameters(), *head.parameters()], lr=0.1)
for _ in range(4):
    hidden = body(torch.randn(8, 4))
    gate = Gate.apply(hidden).long()
    opt.zero_grad()
    head(hidden * gate).square().mean().backward()
    opt.step()
