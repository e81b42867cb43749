import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Round(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return grad


class Codec(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(4, 2), nn.Linear(2, 4)

    def forward(self, x):
        z = self.a(x)
        return self.b(z + torch.rand_like(z) - 0.5 if self.training else Round.apply(z))


model = Codec()
opt = torch.optim.Adam(model.parameters())
for x in torch.randn(5, 8, 4):
    opt.zero_grad()
    F.mse_loss(model.train()(x), x).backward()
    opt.step()
    print(F.mse_loss(model.eval()(x), x).item())
