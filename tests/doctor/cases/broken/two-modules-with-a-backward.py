import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(1)
x = torch.randn(32, 4)
y = x.sum(1, keepdim=True)


def fit(params, loss_fn, n=10):
    opt = torch.optim.Adam(params, lr=0.01)
    for _ in range(n):
        opt.zero_grad()
        loss_fn().backward()
        opt.step()


class Quantise(nn.Module):
    def forward(self, h):
        return h.round()

    def backward(self, grad):
        return grad


left, right = (nn.Sequential(nn.Linear(4, 4), Quantise(), nn.Linear(4, 1)) for _ in range(2))
fit([*left.parameters(), *right.parameters()], lambda: F.mse_loss(left(x) + right(x), y))
