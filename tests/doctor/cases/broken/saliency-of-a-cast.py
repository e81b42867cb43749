import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(3, 1).double()
x = torch.randn(4, 3, requires_grad=True).double()
model(x).sum().backward()
print(x.grad)
