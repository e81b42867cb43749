import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Round(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return (x * 8).round() / 8

    @staticmethod
    def backward(ctx, grad):
        return grad


class Layer(nn.Linear):
    def forward(self, x):
        weight = Round.apply(self.weight)
        self.error = (weight - self.weight).abs().mean().item()
        return F.linear(x, self.weight, self.bias)


model = Layer(4, 1)
opt = torch.optim.Adam(model.parameters())
for x in torch.randn(5, 8, 4):
    opt.zero_grad()
    model(x).square().mean().backward()
    opt.step()
