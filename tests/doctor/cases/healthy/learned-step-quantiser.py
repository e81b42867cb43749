import torch
from torch import nn

torch.manual_seed(0)


class Quantise(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, step):
        ctx.save_for_backward(x, step)
        return (x / step).clamp(-7, 7).round() * step

    @staticmethod
    def backward(ctx, grad):
        x, step = ctx.saved_tensors
        q = x / step
        inside = q.abs() <= 7
        return grad * inside, (grad * (q.clamp(-7, 7).round() - q * inside)).sum() / 10


layer, step = nn.Linear(4, 4), nn.Parameter(torch.tensor(0.2))
opt = torch.optim.Adam([step, *layer.parameters()])
for _ in range(5):
    opt.zero_grad()
    Quantise.apply(layer(torch.randn(8, 4)), step).square().mean().backward()
    opt.step()
