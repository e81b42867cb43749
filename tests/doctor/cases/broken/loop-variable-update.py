import torch

torch.manual_seed(0)
weights = [torch.randn(4, 1, requires_grad=True), torch.zeros(1, requires_grad=True)]
for _ in range(6):
    (torch.randn(8, 4) @ weights[0] + weights[1] - 1).square().mean().backward()
    with torch.no_grad():
        for w in weights:
            w = w - 0.1 * w.grad
