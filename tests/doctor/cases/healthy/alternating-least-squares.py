import torch
import torch.nn.functional as F

torch.manual_seed(0)
left, right = torch.randn(5, 2, requires_grad=True), torch.randn(2, 5, requires_grad=True)
opt, goal = torch.optim.SGD([left, right], lr=0.01), torch.randn(5, 5)
for step in range(16):
    product = left @ right.detach() if step // 4 % 2 else left.detach() @ right
    opt.zero_grad()
    F.mse_loss(product, goal).backward()
    opt.step()
