import torch

import torchrules

torch.manual_seed(0)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0] ** 2 * grad


cube = torchrules.from_function(Cube).apply
print(torch.func.vmap(torch.func.grad(cube))(torch.randn(4)))
