import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(1)
x = torch.randn(32, 4)
y = x.sum(1, keepdim=True)


def mlp(i=4, o=1):
    return nn.Sequential(nn.Linear(i, 8), nn.Tanh(), nn.Linear(8, o))


body, head = mlp(4, 4), mlp()
params = body.parameters()
print(sum(p.numel() for p in params))
opt = torch.optim.SGD([{"params": params}, {"params": head.parameters()}], lr=0.01)
for _ in range(10):
    opt.zero_grad()
    F.mse_loss(head(body(x)), y).backward()
    opt.step()
