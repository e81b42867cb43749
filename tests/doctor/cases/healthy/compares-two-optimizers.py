import torch
from torch import nn

torch.manual_seed(0)


def fit(kind):
    model = nn.Linear(4, 1)
    optimizers = {
        "sgd": torch.optim.SGD(model.parameters(), lr=0.1),
        "adam": torch.optim.Adam(model.parameters()),
    }
    for x in torch.randn(5, 8, 4):
        optimizers[kind].zero_grad()
        model(x).square().mean().backward()
        optimizers[kind].step()


fit("sgd")
fit("adam")
