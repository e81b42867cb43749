"""Run an opaque method on plain tensors, whatever transforms and tracers are open around it."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrules._errors import RuleError
from torchrules._rule.primitives.deferred import defer
from torchrules._rule.reading.definition import Definition, Method
from torchrules._rule.reading.slots import Meta
from torchrules._torch import functorch
from torchrules._torch.compiler import tracing
from torchrules._torch.eager import plain


class Task(NamedTuple):
    definition: Definition
    method: Method
    #: Tensors to tensors, and a description of how they fit together. A partial, as `defer` needs.
    run: Callable[[list[Tensor]], tuple[list[Tensor], Any]]
    #: The tensors that broadcast against each other, if one call can serve a whole batch of them.
    elementwise: Sequence[int] = ()
    random: bool = False

    def error(self, problem: str, fix: str) -> RuleError:
        return self.definition.error(self.method, problem, fix)


class _Batch(NamedTuple):
    size: int
    randomness: str
    dims: tuple[int | None, ...]


def on_host(
    task: Task, tensors: Sequence[Tensor], predict: Callable[[], tuple[list[Meta], Any]]
) -> tuple[list[Tensor], Any]:
    """What `task.run` gives, without history. `predict` stands in for it where there are no values."""
    levels, batches, bare = _strip(task, tensors)
    rebatch = None
    if any(map(functorch.is_legacy_batched, bare)):
        bare, dims, rebatch = functorch.unbatch_legacy(bare)
        batches.insert(0, _Batch(len(bare[dims.index(0)]), "error", tuple(dims)))
    sizes = [batch.size for batch in batches]
    traced = tracing()
    has_values = not traced and all(sizes) and not any(tensor.is_meta for tensor in bare)
    if not has_values:
        metas, description = predict()
        metas = [meta._replace(shape=(*sizes, *meta.shape)) for meta in metas]
    with functorch.Outside():
        if has_values:
            results, description = _run(task, batches, bare)
        elif traced:
            job = functools.partial(_run_as_predicted, task, batches, metas, description)
            name = f"{task.definition.name}.{task.method.name}"
            results = defer(name, job, [tensor.detach() for tensor in bare], metas, task.random)
        else:
            results = [meta.zeros() for meta in metas]
        results = list(map(rebatch, results)) if rebatch else results
    for level in levels:
        results = [functorch.batch(result, 0, level) for result in results]
    return results, description


def _strip(task: Task, tensors: Sequence[Tensor]) -> tuple[list[int], list[_Batch], list[Tensor]]:
    """The vmaps that matter, outermost first, and the tensors under all wrappers."""
    levels: list[int] = []
    batches: list[_Batch] = []
    bare = [functorch.unwrap_if_dead(tensor) for tensor in tensors]
    for transform in reversed(functorch.stack()):
        level = transform.level()
        if transform.key() != functorch.VMAP:
            bare = [functorch.unwrap_if_dead(functorch.untrack(tensor, level)) for tensor in bare]
            continue
        pairs = [functorch.unbatch(tensor, level) for tensor in bare]
        bare, dims = [functorch.unwrap_if_dead(pair[0]) for pair in pairs], tuple(pair[1] for pair in pairs)
        size, randomness = functorch.vmap_settings(transform)
        if task.random and randomness == "error":
            raise task.error(
                "draws random numbers, which vmap's default randomness mode forbids.",
                'Pass randomness="different" or randomness="same" to vmap.',
            )
        if any(dim is not None for dim in dims) or (task.random and randomness == "different"):
            levels.insert(0, level)
            batches.insert(0, _Batch(size, randomness, dims))
    return levels, batches, bare


def _run(task: Task, batches: list[_Batch], tensors: list[Tensor]) -> tuple[list[Tensor], Any]:
    tensors = [plain(tensor) for tensor in tensors]
    aligned = _aligned(task, batches, tensors) if batches else tensors
    if aligned is None:
        return _loop(task, batches, tensors)
    return task.run(aligned)


def _aligned(task: Task, batches: list[_Batch], tensors: list[Tensor]) -> list[Tensor] | None:
    """The tensors with all batch dimensions leading, if broadcasting them is the same as a loop."""
    if task.random or not task.elementwise:
        return None
    dims = list(zip(*(batch.dims for batch in batches)))
    ranks = [tensor.dim() - sum(dim is not None for dim in own) for tensor, own in zip(tensors, dims)]
    rank = max(ranks[index] for index in task.elementwise)
    aligned = []
    for index, (tensor, own) in enumerate(zip(tensors, dims)):
        is_batched = any(dim is not None for dim in own)
        if index not in task.elementwise and (is_batched or ranks[index] > rank):
            return None
        if is_batched:
            for position, dim in enumerate(own):
                tensor = (
                    tensor.unsqueeze(position) if dim is None else tensor.movedim(position + dim, position)
                )
            tensor = tensor[(slice(None),) * len(own) + (None,) * (rank - ranks[index])]
        aligned.append(tensor)
    return aligned


def _loop(task: Task, batches: list[_Batch], tensors: list[Tensor]) -> tuple[list[Tensor], Any]:
    batch, inner = batches[0], batches[1:]
    repeats_draws = task.random and batch.randomness == "same"

    def example(index: int, last: bool) -> tuple[list[Tensor], Any]:
        chosen = [
            tensor if dim is None else tensor.select(dim, index) for tensor, dim in zip(tensors, batch.dims)
        ]
        with _same_draws(tensors) if repeats_draws and not last else contextlib.nullcontext():
            return _run(task, inner, chosen)

    again = example(0, last=False) if repeats_draws else None
    rows = [example(index, last=index == batch.size - 1) for index in range(batch.size)]
    first, description = rows[0]
    if again and not all(torch.allclose(a, b, 0, 0, equal_nan=True) for a, b in zip(again[0], first)):
        raise task.error(
            'draws from a generator other than torch\'s default, so randomness="same" cannot repeat its draw.',
            "Draw with torch, or pass the random numbers as an input.",
        )
    for results, other in rows[1:]:
        if not _alike(other, description) or any(a.shape != b.shape for a, b in zip(results, first)):
            raise task.error(
                "returns other shapes or Python values for different examples of a vmap.",
                "Return and keep only tensors, padded to one shape.",
            )
    return [torch.stack(column) for column in zip(*(results for results, _ in rows))], description


def _same_draws(tensors: list[Tensor]) -> contextlib.AbstractContextManager[Any]:
    devices = {tensor.device for tensor in tensors if tensor.device.type != "cpu"}
    kind = next((device.type for device in devices), "cuda")
    return torch.random.fork_rng(devices=list(devices), device_type=kind)


def _run_as_predicted(
    task: Task, batches: list[_Batch], metas: list[Meta], predicted: Any, tensors: list[Tensor]
) -> list[Tensor]:
    if not all(batch.size for batch in batches):
        return [meta.zeros() for meta in metas]
    results, description = _run(task, batches, tensors)
    if not _alike(description, predicted) or not all(map(_fits, results, metas)):
        came = [(tuple(result.shape), result.dtype) for result in results]
        raise task.error(
            f"returned {came}, but the compiler was told to expect {[(tuple(m.shape), m.dtype) for m in metas]}"
            f"{'' if _alike(description, predicted) else ', in another structure'}.",
            "Write `output_like` to return empty tensors just like forward's, with the same `keep`.",
        )
    # The compiler may write over any of these, so none may be another's memory.
    return [
        result.to(meta.device, meta.dtype, copy=True, memory_format=torch.contiguous_format)
        for result, meta in zip(results, metas)
    ]


def _fits(tensor: Tensor, meta: Meta) -> bool:
    both_real = tensor.is_floating_point() and meta.dtype.is_floating_point
    castable = tensor.dtype == meta.dtype or both_real or (tensor.is_complex() and meta.dtype.is_complex)
    return castable and tensor.shape == tuple(meta.shape)


def _alike(a: object, b: object) -> bool:
    try:
        return bool(a == b)
    except (ValueError, RuntimeError):  # Arrays have no single truth.
        return False
