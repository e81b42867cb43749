import torch

torch.manual_seed(0)


class Cosh(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x.cosh()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_forward(*inputs)

    @staticmethod
    def jvp(ctx, tangent):
        return tangent * ctx.saved_tensors[0].sinh()


print(torch.func.jacfwd(torch.func.jacfwd(Cosh.apply))(torch.tensor(0.5)))
