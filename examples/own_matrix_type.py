"""A matrix type of one's own, with its own transpose rule."""

from dataclasses import dataclass

import torch
from torch.testing import assert_close

import torchrules
from torchrules import Rule


@dataclass
class MyMat:
    """The matrix `m @ n`, kept as its two factors."""

    m: torch.Tensor
    n: torch.Tensor


class Transpose(Rule):
    @staticmethod
    def forward(a):
        return MyMat(a.n.mT, a.m.mT)

    @staticmethod
    def vjp(grad):
        return MyMat(grad.n.mT, grad.m.mT)


def first_row_sum(a):
    transposed = Transpose.apply(a)
    return (transposed.m @ transposed.n)[0].sum()


a = MyMat(torch.randn(3, 2, requires_grad=True), torch.randn(2, 4, requires_grad=True))
gradient = torchrules.grad(first_row_sum)(a)
first_row_sum(a).backward()

assert type(gradient) is MyMat
assert_close((gradient.m, gradient.n), (a.m.grad, a.n.grad))
assert_close((gradient.m, gradient.n), torch.autograd.grad((a.m @ a.n)[:, 0].sum(), (a.m, a.n)))
print(gradient)


# A matrix type that is a tensor subclass can have `torch.transpose` itself use its rule.
class Lower(torch.Tensor):
    """A lower-triangular matrix. What lies above its diagonal must get no gradient."""


class TransposeLower(Rule):
    @staticmethod
    def forward(x, *, dim0, dim1):
        return torch.transpose(x.tril(), dim0, dim1)  # In here the op is the built-in one.

    @staticmethod
    def vjp(grad, dim0, dim1):
        return torch.transpose(grad, dim0, dim1).tril()


def total(x):
    return torch.transpose(x, 0, 1).sum()


plain = torch.ones(3, 3).tril()
with torchrules.override(torch.transpose, TransposeLower, when=lambda x, *dims: isinstance(x, Lower)):
    of_lower = torchrules.grad(total)(plain.as_subclass(Lower))
    of_plain = torchrules.grad(total)(plain)

assert type(of_lower) is Lower
assert torch.equal(of_lower, torch.ones(3, 3).tril())
assert torch.equal(of_plain, torch.ones(3, 3))
print(of_lower, of_plain, sep="\n")
