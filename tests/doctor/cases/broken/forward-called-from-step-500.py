import torch
from torch import nn

torch.manual_seed(0)


class Round(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return grad


body, head = nn.Linear(4, 4), nn.Linear(4, 1)
opt = torch.optim.SGD([*body.parameters(), *head.parameters()], lr=0.01)
for step in range(510):
    hidden = body(torch.randn(8, 4))
    hidden = Round.apply(hidden) if step < 500 else Round.forward(None, hidden)
    opt.zero_grad()
    head(hidden).square().mean().backward()
    opt.step()
