import torch
from torch import nn

torch.manual_seed(0)


class Stretch(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        return x * factor

    @staticmethod
    def backward(ctx, grad):
        return grad / 3, None


layer = nn.Linear(4, 4)
opt = torch.optim.Adam(layer.parameters())
for x in torch.randn(4, 8, 4):
    opt.zero_grad()
    Stretch.apply(layer(x), 3.0).square().mean().backward()
    opt.step()
