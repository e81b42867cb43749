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


class QuantLinear(nn.Linear):
    def forward(self, x):
        return F.linear(x, Quantise.apply(self.weight), self.bias)


layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
layer.linear1 = QuantLinear(8, 16)
opt = torch.optim.Adam(layer.parameters())
x = torch.randn(4, 3, 8)
for _ in range(4):
    opt.zero_grad()
    F.mse_loss(layer(x), x.flip(1)).backward()
    opt.step()
layer.eval()
with torch.no_grad():
    print(layer(x).mean())
