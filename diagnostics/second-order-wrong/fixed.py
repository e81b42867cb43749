import torch

torch.manual_seed(0)


# Run with --verify.
class Sine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return ctx.saved_tensors[0].cos() * grad


x = torch.linspace(0, 1, 8, requires_grad=True)
(slope,) = torch.autograd.grad(Sine.apply(x).square().sum(), x, create_graph=True)
slope.sum().backward()
