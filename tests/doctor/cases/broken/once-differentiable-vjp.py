import torch
from torch import nn


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        ctx.save_for_backward(h)
        return h**3

    @staticmethod
    @torch.autograd.function.once_differentiable
    def vjp(ctx, grad):
        return 3 * ctx.saved_tensors[0] ** 2 * grad


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
opt = torch.optim.Adam(model.parameters())
for _ in range(5):
    points = torch.randn(8, 4, requires_grad=True)
    (slope,) = torch.autograd.grad(Cube.apply(model(points)).square().sum(), points, create_graph=True)
    opt.zero_grad()
    slope.square().mean().backward()
    opt.step()
