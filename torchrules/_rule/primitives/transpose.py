"""Derive one direction from the other: a derivative is a linear map, and the other is its transpose."""

import contextlib
import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from torchrules._errors import RuleError
from torchrules._rule.primitives.announce import Quietly
from torchrules._rule.primitives.deferred import refuse_if_any
from torchrules._rule.primitives.linearity import Linearity, read_graph
from torchrules._rule.primitives.primitive import Seeds
from torchrules._rule.reading.slots import Meta
from torchrules._structures.dtypes import is_inexact, rounding_of
from torchrules._torch import functorch
from torchrules._torch.eager import autocast_active, dense
from torchrules._torch.functorch import ReverseLevel

#: The shapes of a map's variables; `None` for those that are held at zero.
Variables = Sequence[Meta | None]
#: Makes the error that says why a map is not linear.
Refusal = Callable[[str], RuleError]
#: The most entries in the matrix that transposes an opaque map: half a gigabyte in float64.
MATRIX_LIMIT = 2**26

_BY_VALUES = "its values show that it is not"


def pull_back(
    function: Callable[[Sequence[Tensor]], Seeds],
    point: Sequence[Tensor],
    needs: Sequence[bool],
    cotangents: Seeds,
) -> Seeds:
    """Autograd's gradients of `function` for those of its arguments that need one."""

    def of_variables(variables: Seeds, level: ReverseLevel) -> Seeds:
        return function([constant if v is None else v for constant, v in zip(point, variables)])

    return _gradients(
        of_variables, [tensor if need else None for tensor, need in zip(point, needs)], cotangents
    )[0]


def push_forward(
    function: Callable[[Sequence[Tensor]], Seeds],
    point: Sequence[Tensor],
    results: Variables,
    tangents: Seeds,
) -> Seeds:
    """The tangents of the results of `function`, computed as the transpose of `pull_back`."""
    needs = [tangent is not None for tangent in tangents]
    zeros = [meta and meta.zeros() for meta in results]
    return _gradients(lambda seeds, level: pull_back(function, point, needs, seeds), zeros, tangents)[0]


def _gradients(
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
    on_probe: Callable[[Seeds], Seeds],
    variables: Variables,
    seeds: Seeds,
    refusal: Refusal,
    known: Linearity | None = None,
    optional: Collection[int] = (),
) -> tuple[Seeds, Linearity]:
    """The transpose of `linear`, applied to `seeds`, and the proof that it is linear.

    Unless that proof is `known` already, `linear` is given the level of its variables, to watch what it does to them.
    A variable that it does not use gets zeros, or `None` if its position is `optional`. `on_probe` is the same map,
    for values that are made up to test it.
    """
    linearity = known or Linearity()

    def inspected(zeros: Seeds, level: ReverseLevel) -> Seeds:
        nonlocal linearity
        values = linear(zeros, None if known else level)
        used = [value for value in values if value is not None]
        linearity = known or read_graph(filter(level.tracks, used))
        if linearity.nonlinear_op == "not_implemented":
            raise refusal("torch has no derivative for an op that it applies, so that cannot be shown")
        if linearity.nonlinear_op:
            raise refusal(f"it applies `{linearity.nonlinear_op}` to it")
        linearity.has_offset |= not all(map(level.tracks, used))
        return values

    found, at_zero = _gradients(inspected, [meta and meta.zeros() for meta in variables], seeds)
    results: Seeds = [
        meta.zeros() if meta and result is None and at not in optional else result
        for at, (meta, result) in enumerate(zip(variables, found))
    ]
    if linearity.has_offset:
        for value in at_zero:
            if value is not None:
                results = _unless(value.abs() > 0, refusal, "it returns something when that is zero", results)
        results = unless_unmasked([*at_zero, *seeds], refusal, results)
    if linearity.needs_probe:
        results = probed(on_probe, variables, seeds, results, refusal)
    return results, linearity


def unless_unmasked(given: Seeds, refusal: Refusal, results: Seeds, infinities_too: bool = False) -> Seeds:
    """`results`, unless they hold a NaN although what is `given` is finite, as zero times a masked 1/0 is."""
    sources, found = ([each for each in tensors if each is not None] for tensors in (given, results))
    # Half precision overflows by itself, which a loss scaler must get to see.
    if not found or any(
        t.layout is not torch.strided or t.dtype.to_real().itemsize < 4 for t in (*sources, *found)
    ):
        return results
    has_nan = functools.reduce(
        torch.logical_or, [(each * 0 if infinities_too else each).isnan().any() for each in found]
    )
    # `isfinite` fails on a batch of lazily conjugated values.
    fault = functools.reduce(torch.logical_and, [(each * 0 == 0).all() for each in sources], has_nan)
    return _unless(fault, refusal, "it masks a term that is not finite, which transposes to NaN", results)


def probed(
    linear: Callable[[Seeds], Seeds], variables: Variables, seeds: Seeds, results: Seeds, refusal: Refusal
) -> Seeds:
    """`results`, if on some values `linear` is linear and they are its transpose applied to `seeds`.

    This is evidence, not proof, so it serves only where the ops cannot be read.
    """
    tolerance, small, large = _scales([t for t in (*seeds, *results, *variables) if t is not None])
    u, v = (_scattered(variables, salt) for salt in (0, 1))
    with torch.no_grad(), Quietly():
        at_u = linear(u)
        at_v = _scaled(linear(_scaled(v, small)), 1 / small)
        at_both = _scaled(linear(_scaled(_sum(u, v), large)), 1 / large)
        (left, left_size), (right, right_size) = _inner_product(at_u, seeds), _inner_product(u, results)
        differs = (left - right).abs() > tolerance * (left_size + right_size)
        for a, b in zip(at_both, _sum(at_u, at_v)):
            differs = differs if a is None or b is None else differs | differ(a, b, tolerance)
    return _unless(differs, refusal, _BY_VALUES, results)


def matrix_meta(variables: Variables, images: Variables) -> Meta:
    metas = [meta for meta in (*variables, *images) if meta]
    dtype = functools.reduce(torch.promote_types, [meta.dtype.to_real() for meta in metas], torch.float32)
    return Meta((real_size(variables), real_size(images)), dtype, metas[0].device)


def matrix_of(
    linear: Callable[[Seeds], Seeds], variables: Variables, dtype: torch.dtype, refusal: Refusal
) -> Tensor:
    """An opaque map as a real matrix, from one call for each row, if on other values it acts as that matrix."""
    count = real_size(variables)
    device = next(meta.device for meta in variables if meta)
    rows = []
    with Quietly():
        for row in range(count):
            basis = torch.zeros(count, dtype=dtype, device=device)
            basis[row] = 1
            rows.append(_to_vector(images := linear(_from_vector(basis, variables)), dtype))
        matrix = torch.stack(rows)
        tolerance, *scales = _scales([each for each in (*variables, *images) if each is not None])
        for salt, scale in enumerate((1, *scales)):
            probe = _scattered(variables, salt)
            found = _to_vector(linear(_scaled(probe, scale)), dtype) / scale
            vector = _to_vector(probe, dtype)
            with _full_precision(matrix):
                differs = (found - vector @ matrix).abs().sum() > tolerance * (
                    vector.abs() @ matrix.abs()
                ).sum()
            if differs:
                raise refusal(_BY_VALUES)
    return matrix


def times(matrix: Tensor, seeds: Seeds, images: Variables, variables: Variables) -> Seeds:
    """Apply to `seeds` the transpose of the map whose matrix `matrix_of` gave."""
    filled = [meta and (meta.zeros() if seed is None else seed) for meta, seed in zip(images, seeds)]
    with _full_precision(matrix):
        found = _from_vector(torch.mv(matrix, _to_vector(filled, matrix.dtype)), variables)
    return [None if part is None else part.clone() for part in found]  # A view could not be changed in place.


def _full_precision(matrix: Tensor) -> contextlib.AbstractContextManager[Any]:
    is_on = autocast_active() and torch.amp.is_autocast_available(matrix.device.type)
    return torch.autocast(matrix.device.type, enabled=False) if is_on else contextlib.nullcontext()


def real_size(metas: Variables) -> int:
    return sum(math.prod(meta.shape) * (1 + meta.dtype.is_complex) for meta in metas if meta)


def _to_vector(tensors: Seeds, dtype: torch.dtype) -> Tensor:
    reals = [torch.view_as_real(t.resolve_conj()) if t.is_complex() else t for t in tensors if t is not None]
    return torch.cat([real.reshape(-1).to(reals[0].device, dtype) for real in reals])


def _from_vector(vector: Tensor, metas: Variables) -> Seeds:
    parts = iter(vector.split([real_size([meta]) for meta in metas if meta]))

    def shaped(part: Tensor, meta: Meta) -> Tensor:
        part = torch.complex(part[0::2], part[1::2]) if meta.dtype.is_complex else part
        return part.reshape(meta.shape).to(meta.device, meta.dtype)

    return [meta and shaped(next(parts), meta) for meta in metas]


def _unless(fault: Tensor, refusal: Refusal, why: str, results: Seeds) -> Seeds:
    return refuse_if_any("linearity check", fault, functools.partial(refusal, why), results)


def _scales(typed: Sequence[Any]) -> tuple[float, float, float]:
    """A tolerance for these dtypes, and a small and a large factor. Powers of two add no rounding."""
    typed = list(filter(is_inexact, typed))
    tolerance = max(1e-4, 4 * max(map(rounding_of, typed)))
    is_wide = min(torch.finfo(each.dtype).max for each in typed) > 1e30
    return (tolerance, 2.0**-10, -(2.0**40)) if is_wide else (tolerance, 2.0**-4, -32.0)


def _scattered(variables: Variables, salt: int) -> Seeds:
    """Values of both signs that follow no pattern a rule could share, and use up no random numbers."""
    found: list[Tensor | None] = []
    for at, meta in enumerate(variables):
        if meta is None:
            found.append(None)
            continue
        steps = torch.arange(real_size([meta]), device=meta.device) % 4093 + (17 * (3 * at + salt) + 1)
        wide = torch.float64 if meta.dtype in (torch.float64, torch.complex128) else torch.float32
        found += _from_vector((steps * steps).to(wide).mul(0.7391).sin(), [meta])
    return found


def _scaled(tensors: Seeds, factor: float) -> Seeds:
    return [None if tensor is None else tensor * factor for tensor in tensors]


def _sum(left: Seeds, right: Seeds) -> Seeds:
    return [None if a is None or b is None else a + b for a, b in zip(left, right)]


def differ(a: Tensor, b: Tensor, tolerance: float) -> Tensor:
    """Whether they differ by more than this share of their size."""
    a, b = dense(a), dense(b)
    wide = torch.promote_types(a.dtype, torch.float32)
    return (a - b).to(wide).abs().sum() > tolerance * (a.to(wide).abs().sum() + b.to(wide).abs().sum())


def _inner_product(left: Seeds, right: Seeds) -> tuple[Tensor, Tensor]:
    """The real inner product, and the size of its terms."""
    terms = []
    for a, b in zip(left, right):
        if a is not None and b is not None:
            wide = torch.promote_types(a.dtype, torch.float32)
            terms.append((a.to(wide).conj() * b.to(wide)).real)
    return sum(term.sum() for term in terms), sum(term.abs().sum() for term in terms)  # type: ignore[return-value]
