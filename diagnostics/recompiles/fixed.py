import torch

torch.manual_seed(0)


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x * factor

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.factor, None


@torch.compile(backend="eager", dynamic=False)
def loss(x, factor):
    return Scale.apply(x, factor).sum()


for step in range(5):
    loss(torch.randn(4, requires_grad=True), torch.tensor(step + 2)).backward()
