import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(1)
x = torch.randn(32, 4)
y = x.sum(1, keepdim=True)


def mlp(i=4, o=1):
    return nn.Sequential(nn.Linear(i, 8), nn.Tanh(), nn.Linear(8, o))


model = mlp()
log_alpha = torch.zeros(1, requires_grad=True)
opt, oa = torch.optim.Adam(model.parameters()), torch.optim.Adam([log_alpha])
log_alpha = torch.tensor([-1.0], requires_grad=True)
for _ in range(10):
    err = F.mse_loss(model(x), y)
    opt.zero_grad()
    err.backward()
    opt.step()
    oa.zero_grad()
    (log_alpha.exp() * err.detach()).sum().backward()
    oa.step()
