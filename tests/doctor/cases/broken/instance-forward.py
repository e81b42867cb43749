import torch
from torch import nn

torch.manual_seed(0)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return -grad


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head, self.reverse = nn.Linear(4, 4), nn.Linear(4, 1), Reverse()

    def forward(self, x):
        return self.head(self.reverse.forward(None, self.body(x)))


model = Net()
opt = torch.optim.Adam(model.parameters())
for x in torch.randn(5, 8, 4):
    opt.zero_grad()
    model(x).square().mean().backward()
    opt.step()
