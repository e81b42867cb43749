import torch
from torch import nn

torch.manual_seed(0)


class Blend(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return a * b.tanh()

    @staticmethod
    def backward(ctx, grad):
        a, b = ctx.saved_tensors
        return grad * a * (1 - b.tanh() ** 2), grad * b.tanh()


left, right = nn.Linear(4, 4), nn.Linear(4, 4)
opt = torch.optim.Adam([*left.parameters(), *right.parameters()])
for x in torch.randn(4, 8, 4):
    opt.zero_grad()
    Blend.apply(left(x), right(x)).square().mean().backward()
    opt.step()
