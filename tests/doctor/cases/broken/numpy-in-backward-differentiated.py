import numpy as np
import torch
from torch import nn

torch.manual_seed(0)


class Erf(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.erf()

    @staticmethod
    def backward(ctx, grad):
        x = ctx.saved_tensors[0].detach().numpy()
        return grad * torch.from_numpy(2 / np.sqrt(np.pi) * np.exp(-x * x)).to(grad.dtype)


a, b = nn.Linear(2, 4), nn.Linear(4, 1)
opt = torch.optim.Adam([*a.parameters(), *b.parameters()])
for _ in range(4):
    x = torch.randn(8, 2, requires_grad=True)
    y = b(Erf.apply(a(x)))
    (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    opt.zero_grad()
    (y.square().mean() + slope.square().mean()).backward()
    opt.step()
