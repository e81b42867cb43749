import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Sign(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.sign()

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, grad):
        return grad


ACTIVATIONS = {"sign": Sign.forward, "relu": F.relu}


class Net(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.a, self.b, self.act = nn.Linear(4, 4), nn.Linear(4, 1), ACTIVATIONS[kind]

    def forward(self, x):
        return self.b(self.act(self.a(Sign.apply(x))))


model = Net("sign")
opt = torch.optim.Adam(model.parameters())
for _ in range(5):
    opt.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    opt.step()
