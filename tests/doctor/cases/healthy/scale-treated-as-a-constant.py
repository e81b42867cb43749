import torch
from torch import nn

torch.manual_seed(0)


class TopK(torch.autograd.Function):
    @staticmethod
    def forward(ctx, scores, weight):
        ctx.save_for_backward(scores)
        ctx.indices = scores.topk(2).indices
        return torch.zeros_like(scores).scatter(-1, ctx.indices, 1.0) * weight

    @staticmethod
    def backward(ctx, grad):
        return grad, None


layer, head = nn.Linear(4, 4), nn.Linear(4, 1)
opt = torch.optim.Adam([*layer.parameters(), *head.parameters()])
for x in torch.randn(5, 8, 4):
    scores = layer(x)
    opt.zero_grad()
    head(TopK.apply(scores, scores.abs().mean())).square().mean().backward()
    opt.step()
