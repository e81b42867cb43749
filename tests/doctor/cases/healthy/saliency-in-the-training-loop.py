import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(1)
x = torch.randn(32, 4)
y = x.sum(1, keepdim=True)


def mlp(i=4, o=1):
    return nn.Sequential(nn.Linear(i, 8), nn.Tanh(), nn.Linear(8, o))


model = mlp()
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for epoch in range(40):
    opt.zero_grad()
    a = x.clone().requires_grad_()
    F.mse_loss(model(a), y).backward()
    if epoch < 10:
        opt.step()
    else:
        print(a.grad.abs().mean())
