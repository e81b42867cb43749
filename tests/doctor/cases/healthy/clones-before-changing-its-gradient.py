import torch

torch.manual_seed(0)


class Rectify(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.clamp(min=0)

    @staticmethod
    def backward(ctx, grad):
        grad = grad.clone()
        grad[ctx.saved_tensors[0] < 0] = 0
        return grad


w1, w2 = torch.randn(4, 6, requires_grad=True), torch.randn(6, 1, requires_grad=True)
for x in torch.randn(6, 8, 4):
    (Rectify.apply(x @ w1) @ w2).square().mean().backward()
    w1 = (w1 - 0.01 * w1.grad).detach().requires_grad_()
    w2.data -= 0.01 * w2.grad.data
    w2.grad.data.zero_()
