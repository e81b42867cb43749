"""The point at which a rule is checked, the random probes there, and what is known to be true of them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchrules.testing._check.compare import Tolerance
from torchrules.testing._check.differences import Estimate, differentiate, precision
from torchrules.testing._check.subject import Flat, Subject, Tensors, pull


class Point:
    def __init__(
        self,
        subject: Subject,
        as_given: Subject,
        reference: Callable[..., Any] | None,
        rtol: float | None,
        atol: float | None,
    ) -> None:
        self.subject, self.primals, self.paths = subject, subject.primals, subject.paths
        #: The same in the dtypes that the user gave.
        self.as_given = as_given
        self.reference = subject.like(reference) if reference else None
        #: The function that finite differences are taken of.
        self.differenced: Flat = subject
        if self.reference is not None and not _has_a_graph(self.reference, self.primals):
            self.differenced, self.reference = self.reference, None
        self.generator = torch.Generator().manual_seed(0)
        self.outputs = [out.detach() for out in subject(self.primals)]
        self.cotangents = [self.draw(out) for out in self.outputs]
        self.direction = [self.draw(primal) * _scale(primal) for primal in self.primals]
        #: The inputs that are moved in symmetric directions only.
        self.symmetric: list[int] = []
        self.surrogate = bool(getattr(subject.written, "surrogate", False))
        self._slopes: dict[int, list[Estimate]] = {}
        self._first_curvature: Tensor | None = None

        eps = max(torch.finfo(t.dtype).eps for t in (*self.outputs, *self.primals))
        size = max(
            (float(out.abs().nan_to_num(0, 0, 0).mean()) for out in self.outputs if out.numel()), default=0
        )
        default = 1e-4 if eps < 1e-10 else 10 * eps**0.5
        self.tolerance = Tolerance(default if rtol is None else rtol, atol, min(1e4 * eps, eps**0.5) * size)

    def draw(self, like: Tensor) -> Tensor:
        """Random numbers that keep clear of 0 and of 1, at which mistakes hide."""
        shape = (*like.shape, 2)
        magnitude = 0.5 + 1.5 * torch.rand(shape, generator=self.generator, dtype=torch.float64, device="cpu")
        signs = torch.randint(2, shape, generator=self.generator, device="cpu") * 2 - 1
        parts = magnitude * signs
        return (torch.view_as_complex(parts) if like.is_complex() else parts[..., 0].contiguous()).to(
            like.device, like.dtype
        )

    def only(self, index: int, direction: Tensor | None = None) -> list[Tensor]:
        """A direction in which one input moves."""
        moved = self.direction[index] if direction is None else direction
        return [moved if i == index else torch.zeros_like(primal) for i, primal in enumerate(self.primals)]

    def slopes(self, index: int) -> list[Estimate]:
        """Of each output, along one input's direction."""
        if index not in self._slopes:
            self._slopes[index] = differentiate(self.differenced, self.primals, self.only(index))
        return self._slopes[index]

    def keep_symmetric(self, index: int) -> bool:
        """If the input is a symmetric matrix, move it from now on only in ways that keep it one."""
        matrix = self.primals[index]
        if index in self.symmetric or matrix.dim() < 2 or not 1 < matrix.shape[-1] == matrix.shape[-2]:
            return False
        if (matrix - matrix.mH).abs().max() > 1e-6 * matrix.abs().max():
            return False
        self.direction[index] = (self.direction[index] + self.direction[index].mH) / 2
        self.symmetric.append(index)
        self._slopes.pop(index, None)
        return True

    @property
    def by_differences(self) -> bool:
        """Whether finite differences are what the derivative should give."""
        return self.differenced is not self.subject or (not self.surrogate and self.reference is None)

    def gradients_for(self, cotangents: Tensors) -> list[Tensor]:
        return pull(self.subject, self.primals, cotangents)[1]

    @functools.cached_property
    def gradients(self) -> list[Tensor]:
        """By `backward`, against which the other modes are compared."""
        return self.gradients_for(self.cotangents)

    @functools.cached_property
    def curvature(self) -> list[Estimate]:
        """How the gradients change along the direction."""
        return differentiate(
            lambda x: pull(self.subject, x, self.cotangents)[1], self.primals, self.direction
        )

    def first_curvature(self, found: Tensor) -> Tensor:
        """What the first second-order mode found, for a rule that can only be compared with itself."""
        if self._first_curvature is None:
            self._first_curvature = found
        return self._first_curvature

    def computes_in_double(self) -> bool:
        moved = self.subject([x + 1e-9 * v for x, v in zip(self.primals, self.direction)])
        return all(precision(out.detach()) < 1e-10 for out in moved)


def _has_a_graph(function: Flat, primals: Tensors) -> bool:
    try:
        return any(out.requires_grad for out in function([x.clone().requires_grad_() for x in primals]))
    except RuntimeError:  # As from NumPy.
        return False


def _scale(primal: Tensor) -> Tensor:
    """Steps are relative to large values, and to a whole tensor of small ones."""
    size = primal.abs().nan_to_num(0, 0, 0)
    typical = float(size.mean()) if size.any() else 1.0
    return size.clamp(min=min(typical, 1.0))
