import torch
from torch import nn

torch.manual_seed(0)
gain = torch.ones(4, requires_grad=True)


class Amplify(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * gain

    @staticmethod
    def backward(ctx, grad):
        return grad * gain


encoder, head = nn.Linear(4, 4), nn.Linear(4, 1)
optimizer = torch.optim.SGD([*encoder.parameters(), *head.parameters()], lr=0.1)
optimizer.add_param_group({"params": [gain]})
for x in torch.randn(4, 8, 4):
    hidden = Amplify.apply(encoder(x))
    optimizer.zero_grad()
    head(hidden).square().mean().backward()
    optimizer.step()
