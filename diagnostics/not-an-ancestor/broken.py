import torch

torch.manual_seed(0)
points = torch.rand(8, 2, requires_grad=True)
time = points[:, 0]
height = points.sin().prod(1)
print(torch.autograd.grad(height.sum(), time, allow_unused=True))
