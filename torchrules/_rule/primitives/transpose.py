"""Derive one direction from the other: a derivative is a linear map, and the other is its transpose."""

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torchrules._errors import RuleError
from torchrules._rule.primitives.deferred import when_known
from torchrules._rule.primitives.linearity import read_graph
from torchrules._rule.primitives.primitive import Seeds
from torchrules._rule.primitives.watching import Quietly
from torchrules._rule.reading.slots import Meta
from torchrules._torch import functorch
from torchrules._torch.functorch import ReverseLevel

#: The shapes of a map's variables; `None` for those that are held at zero.
Variables = Sequence[Meta | None]
#: Makes the error that says why a map is not linear.
Refusal = Callable[[str], RuleError]


def pull_back(
    function: Callable[[Seeds, ReverseLevel], Seeds], at: Seeds, seeds: Seeds
) -> tuple[list[Tensor | None], list[Tensor | None]]:
    """Autograd's gradients of `function` at a point, and its values there. `None` is a constant or zero."""
    create_graph = torch.is_grad_enabled()
    with ReverseLevel() as level, Quietly():
        variables = [None if value is None else level.variable(value) for value in at]
        values = function(variables, level)
        pairs = [
            (v, seed)
            for v, seed in zip(values, seeds)
            if v is not None and seed is not None and level.tracks(v)
        ]
        wanted = [variable for variable in variables if variable is not None]
        found: Sequence[Tensor | None] = [None] * len(wanted)
        if pairs and wanted:
            outputs, cotangents = zip(*pairs)
            found = torch.autograd.grad(
                outputs, wanted, cotangents, create_graph=create_graph, allow_unused=True
            )
        remaining = iter(found)
        gradients = [None if variable is None else next(remaining) for variable in variables]

        def lowered(tensors: Seeds) -> list[Tensor | None]:
            return [
                None if t is None else functorch.untrack(functorch.unwrap_if_dead(t), level.level)
                for t in tensors
            ]

        return lowered(gradients), lowered(values)


def transpose(
    linear: Callable[[Seeds, ReverseLevel | None], Seeds],
    variables: Variables,
    seeds: Seeds,
    refusal: Refusal,
) -> Seeds:
    """The transpose of `linear`, applied to `seeds`, after proving that it is linear."""
    readings = []

    def inspected(zeros: Seeds, level: ReverseLevel) -> Seeds:
        values = linear(zeros, level)
        used = [value for value in values if value is not None]
        reading = read_graph(filter(level.tracks, used))
        if reading.nonlinear_op:
            raise refusal(f"it applies `{reading.nonlinear_op}` to it")
        reading.has_offset |= not all(map(level.tracks, used))
        readings.append(reading)
        return values

    found, at_zero = pull_back(inspected, [meta and meta.broadcast_zeros() for meta in variables], seeds)
    results: Seeds = [
        meta.zeros() if meta and result is None else result for meta, result in zip(variables, found)
    ]
    if readings[0].has_offset:
        for value in at_zero:
            if value is not None:
                results = _unless(value.abs() > 0, refusal, "it returns something when that is zero", results)
    if readings[0].needs_probe:
        results = probed(lambda probe: linear(probe, None), variables, seeds, results, refusal)
    return results


def probed(
    linear: Callable[[Seeds], Seeds], variables: Variables, seeds: Seeds, results: Seeds, refusal: Refusal
) -> Seeds:
    """`results`, if <linear(u), seeds> = <u, results> for small, middling and large `u`.

    This is evidence, not proof, so it serves only where the ops cannot be read.
    """
    dtypes = [tensor.dtype for tensor in (*seeds, *results) if tensor is not None]
    coarsest = max(map(torch.finfo, dtypes), key=lambda info: info.eps)
    scales = (1e-3, 1.0, 1e6) if coarsest.max > 1e30 else (0.05, 1.0, 50.0)
    tolerance = max(1e-4, 8 * coarsest.eps)
    checked = results
    for number, scale in enumerate(scales):
        probe = [meta and _scattered(meta, scale, 3 * at + number) for at, meta in enumerate(variables)]
        with torch.no_grad(), Quietly():
            left, left_size = _inner_product(linear(probe), seeds)
            right, right_size = _inner_product(probe, results)
            differs = (left - right).abs() > tolerance * (left_size + right_size)
        checked = _unless(differs, refusal, "its values show that it is not", checked)
    return checked


def matrix_of(linear: Callable[[Seeds], Seeds], variables: Variables, dtype: torch.dtype) -> Tensor:
    """An opaque map as a real matrix, from one call for each row."""
    count = real_size(variables)
    device = next(meta.device for meta in variables if meta)
    rows = []
    with Quietly():
        for row in range(count):
            basis = torch.zeros(count, dtype=dtype, device=device)
            basis[row] = 1
            rows.append(to_vector(linear(from_vector(basis, variables)), dtype))
    return torch.stack(rows)


def real_size(metas: Variables) -> int:
    return sum(math.prod(meta.shape) * (1 + meta.dtype.is_complex) for meta in metas if meta)


def to_vector(tensors: Seeds, dtype: torch.dtype) -> Tensor:
    reals = [torch.view_as_real(t.resolve_conj()) if t.is_complex() else t for t in tensors if t is not None]
    return torch.cat([real.reshape(-1).to(reals[0].device, dtype) for real in reals])


def from_vector(vector: Tensor, metas: Variables) -> Seeds:
    parts = iter(vector.split([real_size([meta]) for meta in metas if meta]))

    def shaped(part: Tensor, meta: Meta) -> Tensor:
        part = torch.complex(part[0::2], part[1::2]) if meta.dtype.is_complex else part
        return part.reshape(meta.shape).to(meta.device, meta.dtype)

    return [meta and shaped(next(parts), meta) for meta in metas]


def _unless(fault: Tensor, refusal: Refusal, why: str, results: Seeds) -> Seeds:
    return when_known("linearity check", functools.partial(_refuse_if_any, refusal, why), fault, results)


def _refuse_if_any(refusal: Refusal, why: str, fault: Tensor) -> None:
    if fault.any():
        raise refusal(why)


def _scattered(meta: Meta, scale: float, salt: int) -> Tensor:
    """Values of both signs that follow no pattern a rule could share, and use up no random numbers."""
    steps = torch.arange(real_size([meta]), device=meta.device) % 4093 + (17 * salt + 1)
    wide = torch.float64 if meta.dtype in (torch.float64, torch.complex128) else torch.float32
    values = (steps * steps).to(wide).mul(0.7391).sin() * scale
    return from_vector(values, [meta])[0]  # type: ignore[return-value]


def _inner_product(left: Seeds, right: Seeds) -> tuple[Tensor, Tensor]:
    """The real inner product, and the size of its terms."""
    terms = []
    for a, b in zip(left, right):
        if a is not None and b is not None:
            wide = torch.promote_types(a.dtype, torch.float32)
            terms.append((a.to(wide).conj() * b.to(wide)).real)
    return sum(term.sum() for term in terms), sum(term.abs().sum() for term in terms)  # type: ignore[return-value]
