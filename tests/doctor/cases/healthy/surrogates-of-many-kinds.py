import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Clip(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clamp(-0.5, 0.5)

    @staticmethod
    def backward(ctx, grad):
        return grad


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, w):
        ctx.save_for_backward(w)
        return w.sign() * w.abs().mean(1, keepdim=True)

    @staticmethod
    def backward(ctx, grad):
        return grad * (1 - ctx.saved_tensors[0].tanh() ** 2)


class Levels(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        step = x.abs().max() / 127
        return (x / step).round() * step

    @staticmethod
    def backward(ctx, grad):
        return grad * (1 + 0.2 * ctx.saved_tensors[0].cos())


class Leaky(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.relu()

    @staticmethod
    def backward(ctx, grad):
        return torch.where(ctx.saved_tensors[0] > 0, grad, 0.1 * grad)


layer = nn.Linear(4, 4)
opt = torch.optim.Adam(layer.parameters())
for x in torch.randn(5, 8, 4):
    opt.zero_grad()
    hidden = F.linear(x, Scaled.apply(layer.weight), layer.bias)
    (Clip.apply(Levels.apply(hidden)) + Leaky.apply(hidden)).square().mean().backward()
    opt.step()
