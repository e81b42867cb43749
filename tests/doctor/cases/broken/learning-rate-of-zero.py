import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(1)
x = torch.randn(32, 4)
y = x.sum(1, keepdim=True)


def mlp(i=4, o=1):
    return nn.Sequential(nn.Linear(i, 8), nn.Tanh(), nn.Linear(8, o))


model = mlp()
opt = torch.optim.SGD(model.parameters(), lr=1 // 100)
for _ in range(100):
    opt.zero_grad()
    F.mse_loss(model(x), y).backward()
    opt.step()
