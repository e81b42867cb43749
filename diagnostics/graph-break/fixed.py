import torch

from torchrules import Rule

torch.manual_seed(0)


class Double(Rule):
    @staticmethod
    def forward(x):
        return 2 * x

    @staticmethod
    def partials():
        return 2


@torch.compile(backend="eager")
def loss(x):
    return Double.apply(x.sin()).sum()


loss(torch.randn(4, requires_grad=True)).backward()
