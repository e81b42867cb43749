import torch
from torch import nn

torch.manual_seed(0)


class Clip(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        grad.data.clamp_(-0.001, 0.001)
        return grad


body, head = nn.Linear(4, 4), nn.Linear(4, 1)
opt = torch.optim.Adam([*body.parameters(), *head.parameters()])
for x in torch.randn(5, 8, 4):
    opt.zero_grad()
    head(body(x) + Clip.apply(body(-x))).square().mean().backward()
    opt.step()
