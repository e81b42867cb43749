"""Calculus on functions from a list of tensors to a list of tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor, func

from torchrules._differences import Flat, Tensors


def as_leaves(primals: Tensors) -> list[Tensor]:
    return [primal.clone().requires_grad_() for primal in primals]


def stacked(samples: Sequence[Tensors]) -> list[Tensor]:
    return [torch.stack(column) for column in zip(*samples)]


def func_pull(function: Flat, primals: Tensors, cotangents: Tensors) -> tuple[list[Tensor], list[Tensor]]:
    """The outputs and the gradients, by `torch.func.vjp`."""
    outputs, pullback = func.vjp(function, list(primals))[:2]
    return outputs, pullback([cotangent.clone() for cotangent in cotangents])[0]


def func_push(function: Flat, primals: Tensors, direction: Tensors) -> list[Tensor]:
    """The outputs' tangents, by `torch.func.jvp`."""
    tangents: list[Tensor] = func.jvp(function, (list(primals),), (list(direction),))[1]
    return tangents


def pull(function: Flat, primals: Tensors, cotangents: Tensors) -> tuple[list[Tensor], list[Tensor]]:
    """The outputs and the gradients, by plain `backward`."""
    leaves = [primal.detach().requires_grad_() for primal in primals]
    outputs = function(leaves)
    return [out.detach() for out in outputs], gradients(outputs, leaves, cotangents)


def gradients(
    outputs: Tensors, leaves: Tensors, cotangents: Tensors, create_graph: bool = False
) -> list[Tensor]:
    pairs = [(out, cotangent.clone()) for out, cotangent in zip(outputs, cotangents) if out.requires_grad]
    if not pairs:
        return [torch.zeros_like(leaf) for leaf in leaves]
    tracked, seeds = zip(*pairs)
    found = torch.autograd.grad(tracked, leaves, seeds, create_graph=create_graph, allow_unused=True)
    return [torch.zeros_like(leaf) if gradient is None else gradient for gradient, leaf in zip(found, leaves)]


def dot(left: Tensors, right: Tensors) -> Tensor:
    """The real inner product, under which a vjp is the transpose of a jvp."""
    return torch.stack([torch.real(a.conj() * b).sum().cpu().double() for a, b in zip(left, right)]).sum()
