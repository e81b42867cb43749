import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Quantise(torch.autograd.Function):
    @staticmethod
    def forward(ctx, w):
        return (w * 8).round() / 8

    @staticmethod
    def backward(ctx, grad):
        return grad


class Layer(nn.Linear):
    @torch.no_grad()
    def quantised(self):
        return Quantise.apply(self.weight)

    def forward(self, x):
        return F.linear(x, self.quantised(), self.bias)


model = nn.Sequential(Layer(4, 4), nn.Tanh(), Layer(4, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(4):
    opt.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    opt.step()
