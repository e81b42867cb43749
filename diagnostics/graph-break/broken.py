import torch

torch.manual_seed(0)


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad

    @staticmethod
    def jvp(ctx, tangent):
        return 2 * tangent


@torch.compile(backend="eager")
def loss(x):
    return Double.apply(x.sin()).sum()


loss(torch.randn(4, requires_grad=True)).backward()
