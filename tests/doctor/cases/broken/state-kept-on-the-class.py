import torch
from torch import nn

torch.manual_seed(0)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        Cube.last = x
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return 3 * Cube.last**2 * grad


first, second = nn.Linear(4, 4), nn.Linear(4, 4)
opt = torch.optim.SGD([*first.parameters(), *second.parameters()], lr=0.001)
for _ in range(4):
    opt.zero_grad()
    Cube.apply(second(Cube.apply(first(torch.randn(8, 4))))).mean().backward()
    opt.step()
