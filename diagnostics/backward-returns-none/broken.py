import torch
from torch import nn

torch.manual_seed(0)


class Shift(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, offset):
        return x + offset

    @staticmethod
    def backward(ctx, grad):
        return grad, None


offset = torch.zeros(4, requires_grad=True)
encoder, head = nn.Linear(4, 4), nn.Linear(4, 1)
optimizer = torch.optim.SGD([*encoder.parameters(), *head.parameters()], lr=0.1)
optimizer.add_param_group({"params": [offset]})
for x in torch.randn(4, 8, 4):
    hidden = Shift.apply(encoder(x), offset)
    optimizer.zero_grad()
    head(hidden).square().mean().backward()
    optimizer.step()
