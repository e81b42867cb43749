import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

torch.manual_seed(0)


class Recompute(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, block):
        ctx.block = block
        ctx.save_for_backward(x)
        return block(x)

    @staticmethod
    def backward(ctx, grad):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            ctx.block(x).backward(grad)
        return x.grad, None


stem, block, other = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)
opt = torch.optim.Adam(nn.ModuleList([stem, block, other]).parameters())
for _ in range(5):
    opt.zero_grad()
    hidden = Recompute.apply(stem(torch.randn(8, 4)), block)
    checkpoint(other, hidden, use_reentrant=True).square().mean().backward()
    opt.step()
