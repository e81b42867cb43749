import torch

torch.manual_seed(0)
weight = (torch.randn(4) * 0.1).requires_grad_()
weight.square().sum().backward()
print(weight.grad)
