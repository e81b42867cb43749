import scipy.special
import torch

torch.manual_seed(0)


class Gamma(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return torch.from_numpy(scipy.special.gammaln(x.numpy()))

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, grad):
        return grad * torch.digamma(ctx.saved_tensors[0])


print(torch.func.vmap(torch.func.grad(lambda x: Gamma.apply(x).sum()))(torch.rand(4, 3) + 1))
