import torch
from torch import nn

torch.manual_seed(0)


class TopOne(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        values, indices = x.max(1, keepdim=True)
        ctx.save_for_backward(x, indices)
        ctx.mark_non_differentiable(values)
        return values, indices

    @staticmethod
    def backward(ctx, grad, _):
        x, indices = ctx.saved_tensors
        return torch.zeros_like(x).scatter(1, indices, grad)


body, head = nn.Linear(4, 4), nn.Linear(1, 1)
opt = torch.optim.SGD([*body.parameters(), *head.parameters()], lr=0.1)
for _ in range(4):
    opt.zero_grad()
    head(TopOne.apply(body(torch.randn(8, 4)))[0]).square().mean().backward()
    opt.step()
