import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1))
opt = torch.optim.Adam(model.parameters())
for _ in range(5):
    x, y = torch.randn(8, 2), torch.randn(8, 1)
    weights = dict(model.named_parameters())
    grads = torch.autograd.grad(F.mse_loss(model(x), y), list(weights.values()))
    fast = {name: w - 0.1 * g for (name, w), g in zip(weights.items(), grads)}
    opt.zero_grad()
    F.mse_loss(torch.func.functional_call(model, fast, (x,)), y).backward()
    opt.step()
