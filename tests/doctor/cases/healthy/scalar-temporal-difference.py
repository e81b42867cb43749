import torch
from torch import nn

torch.manual_seed(0)
value = nn.Linear(3, 1)
opt = torch.optim.SGD(value.parameters(), lr=0.1)
for state in torch.randn(6, 3):
    error = 1.0 + 0.9 * value(state + 0.1).item() - value(state)
    opt.zero_grad()
    error.square().sum().backward()
    opt.step()
