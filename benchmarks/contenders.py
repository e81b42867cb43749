"""The same small functions as rules, and written by hand."""

import dataclasses

import numpy as np
import torch

import torchrules
from torchrules import Rule, keep, opaque

softplus = torch.nn.functional.softplus


class Softplus(Rule):
    def forward(x):
        return softplus(x)

    def partials(x):
        return x.sigmoid()


class SoftplusVjp(Softplus):
    def vjp(grad, x):
        return grad * x.sigmoid()


class SoftplusWithOption(Softplus):
    def forward(x, *, threshold=20):
        return softplus(x, threshold=threshold)


class SoftplusJvp(Softplus):
    def jvp(tangent, x):
        return tangent * x.sigmoid()


class Helper:
    """An object of the user's, which could do anything. A method that calls one is watched."""

    def __call__(self, function, x):
        return function(x)


HELPER = Helper()


class Watched(Rule):
    def forward(x):
        return HELPER(softplus, x)

    def partials(x):
        return HELPER(torch.sigmoid, x)


class ClassicWithHelper(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return HELPER(softplus, x)

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return grad * HELPER(torch.sigmoid, x)


class OpaqueSin(Rule):
    @opaque(elementwise=True)
    def forward(x):
        return torch.as_tensor(np.sin(x.numpy()))

    def partials(x):
        return x.cos()


class Classic(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return softplus(x)

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return grad * x.sigmoid()


class Complete(torch.autograd.Function):
    """With all that torch.func needs."""

    @staticmethod
    def forward(x):
        return softplus(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    backward = Classic.backward
    jvp = Classic.backward

    @staticmethod
    def vmap(info, in_dims, x):
        return Complete.apply(x), in_dims[0]


@torch.library.custom_op("benchmarks::softplus", mutates_args=())
def custom_op(x: torch.Tensor) -> torch.Tensor:
    return softplus(x)


custom_op.register_autograd(
    Classic.backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs)
)


class Kept(Rule):
    def forward(x):
        return keep(softplus(x), slope=x.sigmoid())

    def partials(slope):
        return slope


class ClassicKept(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.sigmoid())
        return softplus(x)

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]


class ClassicSin(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.as_tensor(np.sin(x.detach().numpy()))

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].cos()


@dataclasses.dataclass
class Pair:
    x: torch.Tensor
    y: torch.Tensor


class Product(Rule):
    def forward(pair):
        return pair.x * pair.y

    def vjp(grad, pair):
        return Pair(grad * pair.y, grad * pair.x)


class ClassicProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        ctx.save_for_backward(x, y)
        return x * y

    @staticmethod
    def backward(ctx, grad):
        x, y = ctx.saved_tensors
        return grad * y, grad * x


class Recomputed(Rule):
    def forward(module, x):
        return module(x)

    def vjp(grad, module, x):
        return torchrules.vjp(lambda module, x: module(x), module, x)[1](grad)
