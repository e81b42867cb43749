import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(3, 1)
x = torch.randn(4, 3)
y = model(x).sum()
x.requires_grad_(True)
print(torch.autograd.grad(y, x, allow_unused=True))
