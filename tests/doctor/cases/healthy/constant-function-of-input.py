import torch
import torch.nn as nn

torch.manual_seed(1)
x = torch.randn(32, 4)
y = x.sum(1, keepdim=True)
lin = nn.Linear(4, 1)
print(
    torch.func.hessian(lambda v: lin(v).sum())(x[0]),
    torch.func.jacrev(torch.func.grad(lambda v: lin(v).sum()))(x[0]),
)
