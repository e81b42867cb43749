"""Softplus as Triton kernels, in a rule and in a Function. Only a machine with a GPU imports this."""

import torch
import triton
import triton.language as tl

from torchrules import Rule, opaque

BLOCK = 1024


@triton.jit
def softplus(x, out, size, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.log(1 + tl.exp(tl.load(x + at, mask=at < size))), mask=at < size)


@triton.jit
def softplus_backward(x, grad, out, size, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    slope = tl.sigmoid(tl.load(x + at, mask=at < size))
    tl.store(out + at, slope * tl.load(grad + at, mask=at < size), mask=at < size)


def launch(kernel, *operands):
    out = torch.empty_like(operands[0])
    kernel[(triton.cdiv(out.numel(), BLOCK),)](*operands, out, out.numel(), BLOCK=BLOCK)
    return out


def launch_by_address(kernel, *operands):
    """The same, after taking each address as CuPy or ctypes would, so that nothing is known of the writes."""
    for operand in operands:
        operand.data_ptr()
    return launch(kernel, *operands)


def contenders(launch):
    class Ours(Rule):
        @opaque
        def forward(x):
            return launch(softplus, x)

        @opaque
        def vjp(grad, x):
            return launch(softplus_backward, x, grad)

    class Classic(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return launch(softplus, x)

        @staticmethod
        def backward(ctx, grad):
            return launch(softplus_backward, *ctx.saved_tensors, grad)

    return {"rule": Ours.apply, "classic Function": Classic.apply}
