import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(1)
x = torch.randn(32, 4)
y = x.sum(1, keepdim=True)


def mlp(i=4, o=1):
    return nn.Sequential(nn.Linear(i, 8), nn.Tanh(), nn.Linear(8, o))


model = mlp().requires_grad_(False)
delta = torch.zeros_like(x, requires_grad=True)
opt = torch.optim.Adam([delta], lr=0.01)
for _ in range(10):
    opt.zero_grad()
    (-F.mse_loss(model(x + delta), y)).backward()
    opt.step()
    delta = delta.clamp(-0.1, 0.1).detach().requires_grad_()
