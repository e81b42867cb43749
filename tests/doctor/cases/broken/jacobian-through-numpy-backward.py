import torch

torch.manual_seed(0)


class Erf(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.erf()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, grad):
        return torch.from_numpy(grad.detach().numpy() * 2)


print(torch.func.jacrev(Erf.apply)(torch.ones(3)))
