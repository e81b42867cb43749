import torch
from torch import nn

torch.manual_seed(0)


class Rectify(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.relu()

    @staticmethod
    def backward(ctx, grad):
        return grad.masked_fill_(ctx.saved_tensors[0] < 0, 0)


encoder, head = nn.Linear(4, 4), nn.Linear(4, 1)
optimizer = torch.optim.SGD([*encoder.parameters(), *head.parameters()], lr=0.1)
for x in torch.randn(4, 8, 4):
    hidden = encoder(x)
    hidden = hidden + Rectify.apply(hidden)
    optimizer.zero_grad()
    head(hidden).square().mean().backward()
    optimizer.step()
