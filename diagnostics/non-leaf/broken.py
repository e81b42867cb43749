import torch

torch.manual_seed(0)
weight = torch.randn(4, requires_grad=True) * 0.1
weight.square().sum().backward()
print(weight.grad)
