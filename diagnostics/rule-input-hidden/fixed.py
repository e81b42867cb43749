import torch
from torch import nn

torch.manual_seed(0)


class Total(torch.autograd.Function):
    @staticmethod
    def forward(ctx, *parts):
        return parts[0] + parts[1]

    @staticmethod
    def backward(ctx, grad):
        return grad, grad


encoder, head = nn.Linear(4, 4), nn.Linear(4, 1)
optimizer = torch.optim.SGD([*encoder.parameters(), *head.parameters()], lr=0.1)
for x in torch.randn(4, 8, 4):
    hidden = Total.apply(encoder(x), encoder(-x))
    optimizer.zero_grad()
    head(hidden).square().mean().backward()
    optimizer.step()
