import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Prune(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * (x.abs() > 0.1)

    @staticmethod
    def backward(ctx, grad):
        return grad


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(4, 4), nn.Linear(4, 1)

    def forward(self, x):
        return F.linear(self.a(x), self.b.weight, self.b.bias)


model = Net()
for layer in (model.a, model.b):
    layer.register_forward_pre_hook(lambda module, args: (Prune.apply(args[0]),))
opt = torch.optim.Adam(model.parameters())
for _ in range(5):
    opt.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    opt.step()
