"""A derivative marked `opaque`, in each first-order mode."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchrules._rule.opaque.run import Task, job_of, run_opaquely
from torchrules._rule.primitives import transpose
from torchrules._rule.primitives.primitive import Seeds, spread
from torchrules._rule.reading.definition import Method
from torchrules._rule.reading.slots import Meta
from torchrules._rule.record import Record
from torchrules._rule.watching.history import not_transposed
from torchrules._rule.watching.second_run import for_a_probe
from torchrules._rule.written import Written
from torchrules._structures.appearance import with_attributes_of


def opaque_partials(
    call: Record, method: Method, saved: Sequence[Tensor], needs: Sequence[bool]
) -> list[Any]:
    def work(own: Record, tensors: list[Tensor]) -> Seeds:
        out = own.result_metas[0]
        found = Written(own, method, tensors, needs).partials()
        return [
            None if p is None else torch.as_tensor(p, dtype=out.dtype, device=out.device).expand(out.shape)
            for p in found
        ]

    return list(_run(call, method, work, saved, [call.result_metas[0] if need else None for need in needs]))


def opaque_linear(
    call: Record, method: Method, saved: Sequence[Tensor], needs: Sequence[bool], seeds: Seeds
) -> Seeds:
    present = [seed is not None for seed in seeds]

    def work(own: Record, tensors: list[Tensor]) -> Seeds:
        return Written(own, method, tensors[: len(saved)], needs).linear(
            spread(tensors[len(saved) :], present)
        )

    tensors = [*saved, *(seed for seed in seeds if seed is not None)]
    return _run(call, method, work, tensors, _result_metas(call, method, needs))


def opaque_transposed(
    call: Record,
    method: Method,
    saved: Sequence[Tensor],
    needs: Sequence[bool],
    variables: transpose.Variables,
    seeds: Seeds,
    refusal: transpose.Refusal,
) -> Seeds:
    """Transpose an opaque derivative by building its matrix, from one call for each row."""
    images = _result_metas(call, method, needs)
    shape = transpose.real_size(variables), transpose.real_size(images)
    if shape[0] * shape[1] > transpose.MATRIX_LIMIT:
        other = "jvp" if method.name == "vjp" else "vjp"
        raise call.definition.error(
            method,
            f"is opaque, so deriving `{other}` would take {shape[0]} calls and a {shape[0]} x {shape[1]} matrix.",
            f"Write `{other}` as well.",
        )
    if 0 in shape:
        return [meta and meta.zeros() for meta in variables]
    matrix_meta = transpose.matrix_meta(variables, images)

    def work(own: Record, tensors: list[Tensor]) -> Seeds:
        def linear(seeds: Seeds) -> Seeds:
            written = Written(for_a_probe(own, method), method, tensors, needs)
            results = written.linear(seeds)
            if written.communicates:
                raise not_transposed(call, method)
            return results

        return [transpose.matrix_of(linear, variables, matrix_meta.dtype, refusal)]

    (matrix,) = _run(call, method, work, saved, [matrix_meta], whole=False)
    assert matrix is not None
    return transpose.times(matrix, seeds, images, variables)


def _result_metas(call: Record, method: Method, needs: Sequence[bool]) -> list[Meta | None]:
    return call.gradient_metas(needs) if method.name == "vjp" else call.output_metas()


def _run(
    call: Record,
    method: Method,
    work: Any,
    tensors: Sequence[Tensor],
    metas: Sequence[Meta | None],
    whole: bool = True,
) -> Seeds:
    """Run `work(call, tensors)` on plain tensors. With `whole`, an elementwise method gets a batch in one call."""
    wanted = [meta.summed() for meta in metas if meta]
    varied = call.differentiable()
    own = [call.input_metas[index] for index in varied] + call.result_metas
    # In a whole batch, this last tensor shows the batch's dimensions, and then as many as any example has.
    rank = max(len(meta.shape) for meta in own)
    probe = call.result_metas[0]._replace(shape=(1,) * rank, sharding=None).broadcast_zeros()
    constants = [
        at for at, index in enumerate(call.kept) if index < len(call.input_metas) and index not in varied
    ]
    # An output with a dimension of its own, as a stack has, does not broadcast with the inputs.
    whole = whole and rank == max((len(call.input_metas[index].shape) for index in varied), default=0)
    elementwise = (
        [at for at in range(len(tensors) + 1) if at not in constants] if whole and method.elementwise else ()
    )
    task = Task(call.definition, method, elementwise=elementwise, expands=True, brought=call.brought())

    def example(tensors: list[Tensor]) -> tuple[list[Tensor], list[bool]]:
        sizes = tensors[-1].shape[: tensors[-1].dim() - rank]
        found = work(_over_batch(call, sizes, rank) if sizes else call, tensors[:-1])
        found = [each for each, meta in zip(found, metas) if meta]
        results = [
            meta.zeros() if each is None else with_attributes_of(each, each.detach())
            for each, meta in zip(found, wanted)
        ]
        results = [r.reshape(*sizes, *meta.shape) for r, meta in zip(results, wanted)] if sizes else results
        return results, [each is None for each in found]

    job = functools.partial(job_of, task, example)
    found, runs = run_opaquely(task, job, [*tensors, probe], lambda: (wanted, None))
    # A converted Function's `None` leaves a `.grad` empty, which an optimizer tells from zeros.
    absent = map(all, zip(*runs)) if runs else [False] * len(found)
    present = [None if is_absent else each for each, is_absent in zip(found, absent)]
    return spread(present, [meta is not None for meta in metas])


def _over_batch(call: Record, sizes: Sequence[int], rank: int) -> Record:
    def widened(metas: list[Meta]) -> list[Meta]:
        return [m._replace(shape=torch.Size((*sizes, *[1] * (rank - len(m.shape)), *m.shape))) for m in metas]

    return call.replace(input_metas=widened(call.input_metas), result_metas=widened(call.result_metas))
