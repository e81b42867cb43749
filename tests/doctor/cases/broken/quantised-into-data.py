import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Binarise(torch.autograd.Function):
    @staticmethod
    def forward(ctx, w):
        return w.sign()

    @staticmethod
    def backward(ctx, grad):
        return grad.clamp(-1, 1)


class Binary(nn.Linear):
    def forward(self, x):
        self.weight.data = Binarise.apply(self.weight)
        return F.linear(x, self.weight, self.bias)


model = Binary(4, 2)
opt = torch.optim.Adam(model.parameters())
for _ in range(5):
    opt.zero_grad()
    model(torch.randn(8, 4)).square().mean().backward()
    opt.step()
