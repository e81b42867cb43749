import torch
import torch.nn.functional as F

torch.manual_seed(1)
x = torch.randn(32, 4)
y = x.sum(1, keepdim=True)
w = torch.zeros(4, 1, requires_grad=True)
for _ in range(20):
    F.mse_loss(x @ w, y).backward()
    with torch.no_grad():
        w.grad.zero_()
        w -= 0.1 * w.grad
        pass
