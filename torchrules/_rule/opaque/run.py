"""Run Python on plain tensors, whatever transforms and tracers are open around it."""

import functools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrules._errors import RuleError
from torchrules._rule.in_place import shared_by_examples
from torchrules._rule.primitives.batching import under_vmap
from torchrules._rule.primitives.deferred import Unknown, defer
from torchrules._rule.reading.definition import Definition, Method
from torchrules._rule.reading.failures import Untraceable
from torchrules._rule.reading.places import same_values
from torchrules._rule.reading.slots import Meta, meta_of
from torchrules._rule.watching.draws import RandomState
from torchrules._structures.appearance import with_attributes_of
from torchrules._torch import functorch
from torchrules._torch.compiler import dispatch_restored, tracing
from torchrules._torch.eager import dense
from torchrules._torch.sharding import sharding_of

#: Tensors to tensors, and a description of those.
Work = Callable[[list[Tensor]], tuple[list[Tensor], Any]]

_ONE_AT_A_TIME = "Remove `elementwise=True`, and it is called once for each example."


class Batch(NamedTuple):
    """One vmap, with the batch dimension of each tensor."""

    size: int
    randomness: str
    dims: tuple[int | None, ...]


class Task(NamedTuple):
    """How one of a rule's methods takes the examples of a vmap."""

    definition: Definition
    method: Method
    #: Whether it takes one example at a time. If not, it runs under vmap again.
    loops: bool = True
    #: The tensors that broadcast against each other, if one call can serve a whole batch of them.
    elementwise: Sequence[int] = ()
    #: Whether each of those must then have every batch dimension in full.
    expands: bool = False
    random: bool = False
    #: The position of a ticket. Examples whose tickets differ are taken one at a time.
    ticket: int | None = None
    #: The tensors that it may change in place.
    writes: Sequence[int] = ()
    #: The most dimensions of a NumPy array among its arguments, against which a batch must not broadcast.
    array_rank: int = 0
    #: What the call's arguments bring into its reach, such as a generator.
    brought: Sequence[Any] = ()

    def shared_draws(self, batches: Sequence[Batch]) -> RandomState | None:
        """The state from which each example must draw, if one of these vmaps gives them all the same numbers."""
        is_shared = any(batch.randomness == "same" for batch in batches)
        may_draw = self.random or self.method.name != "forward"  # Only `forward` declares it.
        return RandomState(self.definition.reach(self.brought)) if is_shared and may_draw else None

    def error(self, problem: str, fix: str) -> RuleError:
        return self.definition.error(self.method, problem, fix)


def run_opaquely(
    task: Task,
    job: Callable[[list[Batch], Any, list[Tensor]], tuple[list[Tensor], Any]],
    tensors: Sequence[Tensor],
    predict: Callable[[], tuple[list[Meta], Any]],
) -> tuple[list[Tensor], Any]:
    """What `job(batches, predicted, tensors)` gives, without history. Its results have the batches leading.

    Where there are no values, `predict` describes one example's results. A tracer gets an op that runs the job,
    which must be a partial, and is told what was predicted.
    """
    levels, batches, bare = _strip(task, tensors)
    rebatch = None
    if any(map(functorch.is_legacy_batched, bare)):
        bare, dims, rebatch = functorch.unbatch_legacy(bare)
        batches.insert(0, Batch(len(bare[dims.index(0)]), "error", tuple(dims)))
    sizes = [batch.size for batch in batches]
    traced = tracing()
    has_values = not traced and all(sizes) and not (bare and all(tensor.is_meta for tensor in bare))
    if not has_values or any(tensor.is_meta for tensor in bare):
        metas, description = predict()
        has_values = has_values and not any(meta.device.type == "meta" for meta in metas)
        metas = [meta._replace(shape=(*sizes, *meta.shape)) for meta in metas]
    with functorch.Outside():
        bare = [with_attributes_of(tensor, tensor.detach()) for tensor in bare]
        if has_values:
            # A transform that is opened in inference mode switches autograd on for its own level alone.
            with dispatch_restored() if not torch.is_inference_mode_enabled() else nullcontext():
                results, description = job(batches, None, bare)
        elif traced:
            later = functools.partial(_run_as_predicted, task, job, batches, metas, description)
            # The op itself changes nothing, and returns these too.
            written = [bare[at] for at in task.writes]
            name, every = f"{task.definition.name}.{task.method.name}", [*map(meta_of, written), *metas]
            results = defer(name, later, bare, every, random=True, finds_sizes=task.method.name == "forward")
            for tensor in written:
                tensor.copy_(results.pop(0))
        else:
            results = [meta.zeros() for meta in metas]
        results = list(map(rebatch, results)) if rebatch else results
    for level, is_vmap in levels:
        results = [functorch.batch(r, 0, level) if is_vmap else functorch.track(r, level) for r in results]
    return results, description


def job_of(task: Task, work: Work, batches: list[Batch], predicted: None, tensors: list[Tensor]) -> Any:
    """The job that does `work` for each example, and needs no prediction."""
    return for_each_example(task, work, batches, tensors)


def for_each_example(
    task: Task, work: Work, batches: list[Batch], tensors: list[Tensor]
) -> tuple[list[Tensor], list[Any]]:
    """The results of `work` with the batches leading, and the description that each of its runs gave."""
    if not batches:
        results, description = work(tensors)
        return results, [description]
    if (aligned := _aligned(task, batches, tensors)) is not None:
        start = task.shared_draws(batches)
        before = start and start.fingerprint()
        results, description = work(aligned)
        if start and start.fingerprint() != before:
            raise task.error(
                'draws for a whole batch at once, and so cannot follow randomness="same".', _ONE_AT_A_TIME
            )
        sizes = tuple(batch.size for batch in batches)
        if task.method.name == "forward":
            results = [*results[:-1], results[-1].expand(sizes)]  # Its ticket serves them all.
        for result in results:
            if result.shape[: len(sizes)] != sizes:
                raise task.error(
                    f"is declared elementwise, but for a batch of {sizes} it gave shape {tuple(result.shape)}.",
                    _ONE_AT_A_TIME,
                )
        rank = max(aligned[at].dim() for at in task.elementwise)
        # A result with dimensions of its own may have those first, and only their sizes may match the batch's.
        if not any(
            result.shape[start : start + len(sizes)] == sizes
            for result in results
            for start in range(1, result.dim() - rank + 1)
        ):
            return results, [description]
    batch, inner = batches[0], batches[1:]
    dims, loops = list(batch.dims), task.loops
    if not loops and task.ticket is not None and (dim := dims[task.ticket]) is not None:
        tickets = tensors[task.ticket]
        loops = not bool((tickets == tickets.narrow(dim, 0, 1)).all())
        if not loops:
            tensors = [*tensors[: task.ticket], tickets.select(dim, 0), *tensors[task.ticket + 1 :]]
            dims[task.ticket] = None
    batch = batch._replace(dims=tuple(dims))
    if not loops:
        try:
            return _mapped(batch, functools.partial(for_each_example, task, work, inner), tensors)
        except Untraceable:
            pass
    return _looped(task, batch, functools.partial(for_each_example, task, work, inner), tensors)


def _strip(task: Task, tensors: Sequence[Tensor]) -> tuple[list[tuple[int, bool]], list[Batch], list[Tensor]]:
    """The levels to wrap results for and the vmaps among them, outermost first; and the tensors under all wrappers."""
    levels: list[tuple[int, bool]] = []
    batches: list[Batch] = []
    bare = [functorch.unwrap_if_dead(tensor) for tensor in tensors]
    for transform in reversed(functorch.stack()):
        level = transform.level()
        if transform.key() != functorch.VMAP:
            bare = [functorch.unwrap_if_dead(functorch.untrack(tensor, level)) for tensor in bare]
            levels.insert(0, (level, False))
            continue
        pairs = [functorch.unbatch(tensor, level) for tensor in bare]
        bare, dims = [functorch.unwrap_if_dead(pair[0]) for pair in pairs], tuple(pair[1] for pair in pairs)
        size, randomness = functorch.vmap_settings(transform)
        if task.random and task.definition.random and randomness == "error":
            raise task.error(
                "draws random numbers, which vmap's default randomness mode forbids.",
                'Pass randomness="different" or randomness="same" to vmap.',
            )
        if any(dim is not None for dim in dims) or (task.random and randomness == "different"):
            levels.insert(0, (level, True))
            batches.insert(0, Batch(size, randomness, dims))
    return levels, batches, bare


def _aligned(task: Task, batches: list[Batch], tensors: list[Tensor]) -> list[Tensor] | None:
    """The tensors with all batch dimensions leading, if broadcasting them is the same as a loop."""
    if task.random or task.writes or not task.elementwise:
        return None
    dims = list(zip(*(batch.dims for batch in batches)))
    ranks = [tensor.dim() - sum(dim is not None for dim in own) for tensor, own in zip(tensors, dims)]
    rank = max(ranks[index] for index in task.elementwise)
    if task.array_rank > rank:
        return None
    aligned = []
    for index, (tensor, own) in enumerate(zip(tensors, dims)):
        is_batched = any(dim is not None for dim in own)
        if index not in task.elementwise and (is_batched or ranks[index] > rank):
            return None
        if is_batched or (task.expands and index in task.elementwise):
            for position, dim in enumerate(own):
                tensor = (
                    tensor.unsqueeze(position) if dim is None else tensor.movedim(position + dim, position)
                )
            tensor = tensor[(slice(None),) * len(own) + (None,) * (rank - ranks[index])]
            if task.expands:
                tensor = tensor.expand(*(batch.size for batch in batches), *tensor.shape[len(own) :])
        aligned.append(tensor)
    return aligned


def _mapped(batch: Batch, work: Work, tensors: list[Tensor]) -> tuple[list[Tensor], list[Any]]:
    descriptions = []

    def run(wrap: Callable[..., list[Tensor]]) -> list[Tensor]:
        results, found = work(wrap(tensors, batch.dims))
        descriptions.extend(found)
        return results

    pairs = under_vmap(batch.size, batch.randomness, run)
    return [
        r.expand(batch.size, *r.shape) if dim is None else r.movedim(dim, 0) for r, dim in pairs
    ], descriptions


def _looped(task: Task, batch: Batch, work: Work, tensors: list[Tensor]) -> tuple[list[Tensor], list[Any]]:
    strides = [tensors[at].stride(dim) for at in task.writes if (dim := batch.dims[at]) is not None]
    if batch.size > 1 and 0 in strides:
        raise shared_by_examples(task.definition)
    start = task.shared_draws([batch])

    def example(index: int) -> tuple[list[Tensor], list[Any]]:
        if start:
            start.restore()
        own = [t if dim is None else t.select(dim, index) for t, dim in zip(tensors, batch.dims)]
        shared = {at: own[at].clone() for at in task.writes if batch.dims[at] is None}
        results, descriptions = work([shared.get(at, tensor) for at, tensor in enumerate(own)])
        if not all(same_values(copy, own[at]) for at, copy in shared.items()):
            raise shared_by_examples(task.definition)
        # The next example may write its results into the same memory.
        return [result.clone() for result in results], descriptions

    is_declared = task.random and task.definition.random
    again, outcomes = example(0) if start and is_declared and not task.writes else ([], [])
    rows = [example(index) for index in range(batch.size)]
    first = rows[0][0]
    count = outcomes[0].out.stop if outcomes else 0
    if not all(map(same_values, again[:count], first)):
        raise task.error(
            'draws from a generator of its own, so randomness="same" cannot repeat its draw.',
            "Draw with torch, or pass the random numbers as an input.",
        )
    if any([r.shape for r in results] != [r.shape for r in first] for results, _ in rows):
        raise unlike_examples(task)
    columns = zip(*(results for results, _ in rows))
    return [torch.stack(column) for column in columns], [each for _, found in rows for each in found]


def unlike_examples(task: Task) -> RuleError:
    return task.error(
        "returns other shapes or Python values for different examples of a vmap.",
        "Return only tensors, set no attribute on them, and pad those that it returns or keeps to one shape.",
    )


def _run_as_predicted(
    task: Task, job: Any, batches: list[Batch], metas: list[Meta], predicted: Any, tensors: list[Tensor]
) -> list[Tensor]:
    written = {at: tensors[at].clone(memory_format=torch.contiguous_format) for at in task.writes}
    if not all(batch.size for batch in batches):
        return [*written.values(), *(meta.zeros() for meta in metas)]
    results, _ = job(batches, predicted, [written.get(at, tensor) for at, tensor in enumerate(tensors)])
    found: dict[Unknown, int] = {}
    if len(results) != len(metas) or not all(map(functools.partial(_fits, task, found), results, metas)):
        came, told = ([(tuple(each.shape), each.dtype) for each in side] for side in (results, metas))
        raise unpredicted(task, f"returned {came}, but the compiler was told to expect {told}.")
    # The compiler may write over any of these, so none may be another's memory.
    copies = [
        dense(result).to(meta.device, meta.dtype, copy=True, memory_format=torch.contiguous_format)
        for result, meta in zip(results, metas)
    ]
    for result, copy in zip(results, copies):
        if result.dtype != copy.dtype and bool((copy.isinf() & ~dense(result).isinf().to(copy.device)).any()):
            raise unpredicted(
                task, f"returned {result.dtype}, which overflows the {copy.dtype} that was expected."
            )
    if getattr(predicted, "by_ticket", False):
        vars(copies[-1].untyped_storage()).update(vars(results[-1].untyped_storage()))
    return [*written.values(), *copies]


def unpredicted(task: Task, problem: str) -> RuleError:
    if task.method.opaque and not task.definition.is_converted:
        return task.error(
            problem, "Write `output_like` to return empty tensors just like forward's, with the same `keep`."
        )
    return task.error(
        problem, "Pass the setting that decides this as an option, so that a change recompiles."
    )


def _fits(task: Task, found: dict[Unknown, int], tensor: Tensor, meta: Meta) -> bool:
    """Whether a result is as predicted. `found` holds the size that each unknown one first turned out to be."""
    pairs = zip(meta.shape, tensor.shape)
    shape = [found.setdefault(told, size) if isinstance(told, Unknown) else told for told, size in pairs]
    is_alike = tensor.dim() == len(meta.shape) and list(tensor.shape) == shape
    both_real = tensor.is_floating_point() and meta.dtype.is_floating_point
    castable = task.method.opaque and (both_real or (tensor.is_complex() and meta.dtype.is_complex))
    return (
        (tensor.dtype == meta.dtype or castable)
        and is_alike
        and bool(meta.sharding) == bool(sharding_of(tensor))
    )
