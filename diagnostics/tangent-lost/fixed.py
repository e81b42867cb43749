import torch

from torchrules import Rule

torch.manual_seed(0)


class Cosh(Rule):
    @staticmethod
    def forward(x):
        return x.cosh()

    @staticmethod
    def partials(x):
        return x.sinh()


print(torch.func.jacfwd(torch.func.jacfwd(Cosh.apply))(torch.tensor(0.5)))
