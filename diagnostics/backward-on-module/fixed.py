import torch
from torch import nn

from torchrules import Rule

torch.manual_seed(0)


class Reverse(Rule):
    surrogate = True

    @staticmethod
    def forward(x):
        return x.clone()

    @staticmethod
    def partials():
        return -1


reverse = Reverse.module()
encoder, head = nn.Linear(4, 4), nn.Linear(4, 1)
optimizer = torch.optim.SGD([*encoder.parameters(), *head.parameters()], lr=0.1)
for x in torch.randn(4, 8, 4):
    hidden = reverse(encoder(x))
    optimizer.zero_grad()
    head(hidden).square().mean().backward()
    optimizer.step()
