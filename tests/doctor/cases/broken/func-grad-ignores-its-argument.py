import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.func import grad

torch.manual_seed(1)
x = torch.randn(32, 4)
y = x.sum(1, keepdim=True)


def mlp(i=4, o=1):
    return nn.Sequential(nn.Linear(i, 8), nn.Tanh(), nn.Linear(8, o))


model = mlp()
params = {k: v.detach() for k, v in model.named_parameters()}


def loss(params):
    out = model(x)
    return F.mse_loss(out, y)


for _ in range(8):
    g = grad(loss)(params)
    params = {k: v - 0.05 * g[k] for k, v in params.items()}
