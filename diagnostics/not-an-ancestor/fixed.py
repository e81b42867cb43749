import torch

torch.manual_seed(0)
points = torch.rand(8, 2, requires_grad=True)
time = points[:, 0]
height = time.sin() * points[:, 1].sin()
print(torch.autograd.grad(height.sum(), time, allow_unused=True))
