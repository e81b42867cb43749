"""Ops that a `vjp` may apply to its cotangent: forward mode must be the transpose of its matrix."""

import pytest
import torch
import torch.nn.functional as F
from torch import func
from torch.testing import assert_close

from torchrules import Rule

A = torch.randn(4, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) + 3 * torch.eye(4)
INDEX = torch.tensor([2, 0, 0, 3])


def assembled(g):
    total = torch.zeros_like(g)
    total[1:] += g[:-1]
    total[0] = 2 * g[3]
    return total


class Solve(Rule):
    def forward(a, b):
        return torch.linalg.solve(a, b)

    def vjp(grad, a, out):
        to_b = Solve.apply(a.mT, grad)
        return -to_b @ out.mT, to_b


LINEAR = [
    lambda g: A @ g @ A - g.mT / A,
    lambda g: torch.einsum("ij,jk,kl->il", A, g, A),
    lambda g: g - g.mean(0) + g.trace() + g.sum(1, keepdim=True).expand_as(g),
    lambda g: g.cumsum(0).flip(1).roll(1, 0).tril() + g.triu().rot90(),
    lambda g: g[INDEX] + g.gather(0, INDEX.expand(4, 4)) + g.index_select(1, INDEX),
    lambda g: torch.zeros_like(g).index_add(0, INDEX, g).scatter_add(1, INDEX.expand(4, 4), g),
    lambda g: torch.where(A > 0, g, 0).masked_fill(A > 1, 0),
    lambda g: F.pad(g[1:], (0, 0, 1, 0)) + F.pad(g[None, :, 1:], (1, 0), mode="reflect")[0],
    lambda g: torch.cat(g.split(2)[::-1]) + torch.stack(g.unbind(1)) + torch.diag_embed(g.diagonal()),
    lambda g: torch.fft.irfft(torch.fft.rfft(g) * 1j, 4) + torch.fft.fft2(g).conj().imag,
    lambda g: torch.linalg.solve(A, g) + torch.linalg.solve_triangular(A.triu(), g, upper=True),
    lambda g: torch.linalg.lu_solve(*torch.linalg.lu_factor(A), g) + torch.cholesky_solve(g, A.tril()),
    lambda g: F.conv2d(g[None], A[None, None, :3, :3], padding=1)[0] + F.linear(g, A, g[0]),
    lambda g: F.interpolate(F.avg_pool2d(g[None, None], 2), scale_factor=2, mode="bilinear")[0, 0],
    lambda g: torch.addcmul(g, g, A) + torch.addcdiv(g, g, A) + torch.lerp(g, g.mT, A) + torch.addmm(g, A, g),
    lambda g: torch.outer(g @ A[0], A[1]) + g[0].dot(A[0]) + torch.kron(g[:2, :2], A[:2, :2]),
    lambda g: (g.float() * 2).type_as(g).clone().contiguous().repeat(2, 1)[2:6].neg() + g.new_zeros(4),
    lambda g: func.vjp(lambda a: F.gelu(F.layer_norm(a, (4,))).softmax(0).tanh().sigmoid().relu(), A)[1](g)[
        0
    ],
    lambda g: func.vmap(lambda row: A @ row)(g),
    lambda g: sum(g * k for k in range(3)),
    lambda g: Solve.apply(A, g),
    assembled,
]


@pytest.mark.parametrize("linear", LINEAR)
def test_transpose(linear):
    rule = type("Linear", (Rule,), {"forward": lambda x: x * 1, "vjp": lambda grad: linear(grad)})
    matrix = torch.stack([linear(basis.view(4, 4)).flatten() for basis in torch.eye(16, dtype=A.dtype)])
    assert_close(func.jacfwd(rule.apply)(A).reshape(16, 16), matrix)
