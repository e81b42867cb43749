"""Triton kernels for x³ and its derivative. Each may be given one tensor as an operand and as `out`."""

import torch
import triton
import triton.language as tl

BLOCK = 128


@triton.jit
def cube(x, unused, out, size, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + at, mask=at < size)
    tl.store(out + at, value * value * value, mask=at < size)


@triton.jit
def cube_backward(x, grad, out, size, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + at, mask=at < size)
    tl.store(out + at, 3 * value * value * tl.load(grad + at, mask=at < size), mask=at < size)


def launch(kernel, x, other, out=None):
    x, other = x.contiguous(), other.contiguous()
    out = torch.empty_like(x) if out is None else out
    kernel[(triton.cdiv(x.numel(), BLOCK),)](x, other, out, x.numel(), BLOCK=BLOCK)
    return out
