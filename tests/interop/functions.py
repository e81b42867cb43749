"""Functions written in each of the ways that people write them."""

import numpy as np
import torch
from torch.autograd import Function
from torch.autograd.function import once_differentiable


class Cube(Function):
    @staticmethod
    def forward(ctx, x, factor=1.0):
        ctx.save_for_backward(x)
        ctx.factor = factor
        return factor * x**3

    @staticmethod
    def backward(ctx, grad):
        return 3 * ctx.factor * ctx.saved_tensors[0] ** 2 * grad, None


class Power(Function):
    exponent = 2

    @classmethod
    def forward(cls, ctx, x):
        ctx.slope = cls.exponent * x ** (cls.exponent - 1)
        return x**cls.exponent

    @classmethod
    def backward(cls, ctx, grad):
        slope = ctx.slope
        del ctx.slope
        return slope.mul_(grad)


class Fourth(Power):
    exponent = 4


class Ragged(Function):
    """What it keeps has another shape, and other Python values, for each example."""

    @staticmethod
    def forward(ctx, x):
        ctx.where, ctx.top = (x > 0).nonzero(as_tuple=True), x.max().item()
        return x.relu()

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        result = torch.zeros_like(grad)
        result[ctx.where] = grad[ctx.where] * ctx.top
        return result


class ByNumpy(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.x = x.detach().numpy()
        return torch.from_numpy(np.sin(ctx.x))

    @staticmethod
    def backward(ctx, grad):
        return torch.from_numpy(grad.detach().numpy() * np.cos(ctx.x))


class InPlace(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        ctx.save_for_backward(x.exp_())
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad.mul_(ctx.saved_tensors[0])


class Several(Function):
    @staticmethod
    def forward(x, y):
        return x * y, x.argmax(), (x > 0).to(x.dtype), "label"

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)
        ctx.mark_non_differentiable(output[2])

    @staticmethod
    def backward(ctx, grad, _index, _mask, _label):
        x, y = ctx.saved_tensors
        return grad * y if ctx.needs_input_grad[0] else None, grad * x


class Clip(Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return grad.clamp(-0.1, 0.1)


class PartlyDetached(Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return grad + grad.detach()


class Adjoint(Function):
    """Takes a module beside its parameters, as ODE solvers do."""

    @staticmethod
    def forward(ctx, module, x, *parameters):
        ctx.module = module
        ctx.save_for_backward(x, *parameters)
        return module(x)

    @staticmethod
    def backward(ctx, grad):
        x, *parameters = ctx.saved_tensors
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            return None, *torch.autograd.grad(ctx.module(x), (x, *parameters), grad, allow_unused=True)


class KeepsItsGraph(Function):
    @staticmethod
    def forward(ctx, x):
        with torch.enable_grad():
            ctx.x = x.detach().requires_grad_()
            ctx.y = ctx.x.sin()
        return ctx.y.detach()

    @staticmethod
    def backward(ctx, grad):
        return 2 * torch.autograd.grad(ctx.y, ctx.x, grad)[0]


class ReadsGrad(KeepsItsGraph):
    @staticmethod
    def backward(ctx, grad):
        with torch.enable_grad():
            ctx.x.sin().backward(2 * grad)
        return ctx.x.grad


class UsesUpItsContainers(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.parts, ctx.array = [{"slope": x.cos()}], np.ones(x.shape)
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        ctx.array *= 2
        return grad * ctx.parts.pop()["slope"].mul_(torch.from_numpy(ctx.array))


class SavesIfNeeded(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.slope = 2 * x.cos() if x.requires_grad else 0
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.slope


class OwnJvp(Function):
    """Its two derivatives disagree, so that each can be told from the other's transpose."""

    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, grad: -grad)
    jvp = staticmethod(lambda ctx, tangent: 5 * tangent)
