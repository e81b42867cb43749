"""A derivative marked `opaque`, in each first-order mode."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchrules._rule.general.host import Task, on_host
from torchrules._rule.general.written import Written
from torchrules._rule.primitives import transpose
from torchrules._rule.primitives.primitive import Seeds
from torchrules._rule.reading.definition import Method
from torchrules._rule.reading.slots import Meta, meta_of
from torchrules._rule.record import Record
from torchrules._structures.dtypes import is_inexact

#: The most entries in the matrix that transposes an opaque derivative: half a gigabyte in float64.
MATRIX_LIMIT = 2**26


def partials(call: Record, method: Method, saved: Sequence[Tensor], needs: Sequence[bool]) -> list[Any]:
    out = call.result_metas[0]
    # Under vmap this last tensor tells how many dimensions an example has.
    tensors = [*saved, out.broadcast_zeros()]
    broadcasting = {*call.differentiable(), len(call.input_metas)}
    elementwise = [at for at, index in enumerate(call.kept) if index in broadcasting] + [len(saved)]
    task = Task(
        call.definition, method, functools.partial(_partials, call, method, needs, elementwise), elementwise
    )
    if not method.opaque:  # It has not promised to treat a batch element by element.
        task = task._replace(elementwise=())
    found, _ = on_host(task, tensors, lambda: ([out] * sum(needs), None))
    return list(_spread(found, needs))


def as_written(
    call: Record, method: Method, saved: Sequence[Tensor], needs: Sequence[bool], seeds: Seeds
) -> Seeds:
    present = [seed is not None for seed in seeds]
    metas = _result_metas(call, method, needs)
    task = Task(call.definition, method, functools.partial(_linear, call, method, needs, present))
    tensors = [*saved, *(seed for seed in seeds if seed is not None)]
    found, _ = on_host(task, tensors, lambda: ([meta for meta in metas if meta], None))
    return _spread(found, [meta is not None for meta in metas])


def transposed(
    call: Record,
    method: Method,
    saved: Sequence[Tensor],
    needs: Sequence[bool],
    variables: transpose.Variables,
    seeds: Seeds,
) -> Seeds:
    """Autograd cannot see the map, so its matrix is built, from one call for each row."""
    images = _result_metas(call, method, needs)
    shape = transpose.real_size(variables), transpose.real_size(images)
    if shape[0] == 0 or shape[1] == 0:
        return [meta and meta.zeros() for meta in variables]
    if shape[0] * shape[1] > MATRIX_LIMIT:
        other = "jvp" if method.name == "vjp" else "vjp"
        raise call.definition.error(
            method,
            f"is opaque, so deriving `{other}` would take {shape[0]} calls and a {shape[0]} x {shape[1]} matrix.",
            f"Write `{other}` as well.",
        )
    metas = [meta for meta in (*variables, *images) if meta]
    dtype = functools.reduce(torch.promote_types, [meta.dtype.to_real() for meta in metas], torch.float32)
    matrix_meta = Meta(shape, dtype, metas[0].device)
    task = Task(
        call.definition, method, functools.partial(_matrix, call, method, needs, list(variables), dtype)
    )
    # The zero is there for a derivative that asks for no tensor: an op takes its device from one.
    (matrix,), _ = on_host(
        task, [*saved, matrix_meta._replace(shape=()).zeros()], lambda: ([matrix_meta], None)
    )
    vector = transpose.to_vector(
        [meta and (meta.zeros() if s is None else s) for meta, s in zip(images, seeds)], dtype
    )
    return transpose.from_vector(torch.mv(matrix, vector), variables)


def _result_metas(call: Record, method: Method, needs: Sequence[bool]) -> list[Meta | None]:
    if method.name == "vjp":
        return [meta if need else None for meta, need in zip(call.input_metas, needs)]
    return [meta if is_inexact(meta) else None for meta in call.result_metas[: call.output_count]]


def _spread(tensors: Sequence[Tensor], present: Sequence[bool]) -> Seeds:
    remaining = iter(tensors)
    return [next(remaining) if is_present else None for is_present in present]


def _partials(
    call: Record, method: Method, needs: Sequence[bool], elementwise: list[int], tensors: list[Tensor]
) -> tuple[list[Tensor], None]:
    # With a whole batch in one call, the output is larger than the one that `call` saw.
    shape = torch.broadcast_shapes(*(tensors[at].shape for at in elementwise))
    out = meta_of(tensors[-1])._replace(shape=shape)
    found = Written(call.with_output(out), method, tensors[:-1], needs, None).partials()
    fitted = [torch.as_tensor(p, dtype=out.dtype, device=out.device) for p in found if p is not None]
    return [partial.detach().expand(shape) for partial in fitted], None


def _linear(
    call: Record, method: Method, needs: Sequence[bool], present: Sequence[bool], tensors: list[Tensor]
) -> tuple[list[Tensor], None]:
    count = len(call.kept)
    found = _apply(call, method, needs, tensors[:count], _spread(tensors[count:], present))
    return [tensor.detach() for tensor in found if tensor is not None], None


def _matrix(
    call: Record,
    method: Method,
    needs: Sequence[bool],
    variables: transpose.Variables,
    dtype: torch.dtype,
    tensors: list[Tensor],
) -> tuple[list[Tensor], None]:
    linear = functools.partial(_apply, call, method, needs, tensors[:-1])
    return [transpose.matrix_of(linear, variables, dtype).detach()], None


def _apply(
    call: Record, method: Method, needs: Sequence[bool], saved: Sequence[Tensor], seeds: Seeds
) -> Seeds:
    written = Written(call, method, saved, needs, None)
    return written.vjp(seeds) if method.name == "vjp" else written.jvp(seeds)
