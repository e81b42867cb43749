import torch

torch.manual_seed(0)


class Sinh(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sinh()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].cosh()


x = torch.randn(3, dtype=torch.float64, requires_grad=True)
print(torch.autograd.gradcheck(Sinh.apply, x), torch.autograd.gradgradcheck(Sinh.apply, x))
