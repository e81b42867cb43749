import torch

torch.manual_seed(0)


@torch.library.custom_op("cases::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return x**3


cube.register_autograd(
    lambda ctx, grad: 3 * ctx.saved_tensors[0] ** 2 * grad,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def loss(x):
    return cube(x).sum()


print(torch.func.grad(loss)(torch.ones(3)))
