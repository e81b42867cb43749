import torch
from torch import nn

torch.manual_seed(0)


class Drop(torch.autograd.Function):
    calls = 0

    @staticmethod
    def forward(ctx, x):
        Drop.calls += 1
        ctx.mask = (torch.rand_like(x) > 0.5) * 2.0
        return x * ctx.mask

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.mask


class Root(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a):
        x = torch.ones_like(a)
        for _ in range(20):
            x = (x + a / x) / 2
        ctx.save_for_backward(x)
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad / (2 * ctx.saved_tensors[0])


layer = nn.Linear(4, 4)
opt = torch.optim.Adam(layer.parameters())
for _ in range(5):
    opt.zero_grad()
    Root.apply(Drop.apply(layer(torch.randn(8, 4))).square() + 1).mean().backward()
    opt.step()
print(Drop.calls, torch.rand(1))
