import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
layer = nn.Linear(4, 4)
slope = torch.tensor(0.1, requires_grad=True)
opt = torch.optim.SGD([slope, *layer.parameters()], lr=0.1)
for _ in range(4):
    hidden = F.leaky_relu(layer(torch.randn(8, 4)), slope.item())
    opt.zero_grad()
    hidden.sum().backward()
    opt.step()
