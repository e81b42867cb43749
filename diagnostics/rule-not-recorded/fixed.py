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


encoder, head = nn.Linear(4, 4), nn.Linear(4, 1)
optimizer = torch.optim.SGD([*encoder.parameters(), *head.parameters()], lr=0.1)
for x in torch.randn(4, 8, 4):
    hidden = encoder(x)
    hidden = Round.apply(hidden)
    optimizer.zero_grad()
    head(hidden).square().mean().backward()
    optimizer.step()
