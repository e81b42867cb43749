import torch

torch.manual_seed(0)


class Round(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backwards(ctx, grad):
        return grad


x = torch.randn(4, requires_grad=True)
Round.apply(x).sum().backward()
