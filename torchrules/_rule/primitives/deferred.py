"""Python that a traced graph must run later, on real values: one op serves for all of it."""

import copy
import dataclasses
import functools
import itertools
import uuid
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from torchrules._errors import RuleError
from torchrules._rule.primitives.primitive import Primitive, Seeds
from torchrules._rule.reading.slots import SYMBOLS, Meta, meta_of
from torchrules._structures.dtypes import is_coarse
from torchrules._torch import functorch
from torchrules._torch.compiler import (
    compiling,
    dispatch_restored,
    example_size,
    off_the_record,
    tracing,
    unknowns_in,
)
from torchrules._torch.eager import assert_on_device
from torchrules._torch.effects import define_effect
from torchrules._torch.frames import traced_whole_or_not_at_all
from torchrules._torch.probes import is_capturing_stream
from torchrules._torch.replays import backward_pass

Job = Callable[[list[Tensor]], list[Tensor]]

# A key means something in this process alone. Each is used once, so no two runs are ever merged.
PROCESS = uuid.uuid4().hex[:12]
_serials = itertools.count()
_jobs: dict[str, tuple[Job, list[Meta], int]] = {}
#: The checks that have passed on a device, by their names and messages, each with the backward pass that it did so in.
_passed: dict[tuple[str, str], int] = {}


class _Hole:
    """Where a symbolic number stood."""

    def __init__(self, kind: type, number: int) -> None:
        self.kind, self.number = kind, number


@dataclasses.dataclass(frozen=True)
class Unknown:
    """A size that only running the job tells."""

    name: str


def defer(
    name: str,
    job: Job,
    tensors: list[Tensor],
    metas: list[Meta],
    random: bool = False,
    finds_sizes: bool = False,
) -> list[Tensor]:
    """Put `job(tensors)` into the graph being traced. It must return fresh, contiguous tensors like `metas`.

    Symbolic numbers in `job`, a partial, are replaced by their values when it runs. With `finds_sizes`, a size
    in `metas` that depends on values, and is none of the tensors', is the job's to decide, and is `Unknown` to it.
    """
    given = list(map(meta_of, tensors))
    if not any(meta.sharding for meta in (*given, *metas)):
        return _defer(name, job, tensors, metas, random, finds_sizes)
    # The op sees only this rank's shards.
    with off_the_record():
        shards = [meta_of(_shard(meta.zeros(), meta)) for meta in metas]
    whole = functools.partial(_on_shards, job, given, metas)
    return list(
        map(_joined, _defer(name, whole, list(map(_shard, tensors, given)), shards, random, False), metas)
    )


def _shard(tensor: Tensor, meta: Meta) -> Tensor:
    return meta.sharding.shard_of(tensor) if meta.sharding else tensor


def _joined(shard: Tensor, meta: Meta) -> Tensor:
    return meta.sharding.joined(shard, meta.shape) if meta.sharding else shard


def _on_shards(job: Job, given: list[Meta], metas: list[Meta], shards: list[Tensor]) -> list[Tensor]:
    return [shard.contiguous() for shard in map(_shard, job(list(map(_joined, shards, given))), metas)]


def _defer(
    name: str, job: Job, tensors: list[Tensor], metas: list[Meta], random: bool, finds_sizes: bool
) -> list[Tensor]:
    sizes: list[Any] = []
    floats: list[Tensor] = []
    fresh = unknowns_in(size for meta in metas for size in meta.shape) if finds_sizes else set()
    fresh -= unknowns_in(size for tensor in tensors for size in tensor.shape)

    def punch(value: Any) -> Any:
        if unknowns_in([value]) & fresh:
            return Unknown(str(value))
        if isinstance(value, torch.SymFloat):
            # As a tensor, since an op's float argument would be a constant of the graph.
            floats.append(torch.ones((), dtype=torch.float64, device="cpu") * cast(float, value))
            return _Hole(float, len(floats) - 1)
        if isinstance(value, torch.SymInt):
            sizes.append(value)
            return _Hole(int, len(sizes) - 1)
        return bool(value) if isinstance(value, torch.SymBool) else value

    key = f"{name}#{next(_serials)}@{PROCESS}"
    _jobs[key] = _mapped(job, punch), _mapped(metas, punch), len(tensors)
    op = torch.ops.torchrules.run_random if random else torch.ops.torchrules.run
    return op(key, (tensors or [metas[0].zeros()])[0], [*tensors, *floats], sizes)  # type: ignore[no-any-return]


def when_known(name: str, action: Callable[[Tensor], None], witness: Tensor, results: Seeds) -> Seeds:
    """Call `action` on the plain values of `witness`: now, or in a graph before any of `results` is used."""
    with functorch.Outside():
        values = functorch.under_legacy_vmap(functorch.raw(witness)).detach()
        if not tracing():
            if not values.is_meta:
                action(values)
            return results
        meta = Meta((), torch.uint8, values.device)
        (zero,) = defer(name, functools.partial(_act, action, meta), [values], [meta])
    # A transform that differentiates the results may use only their derivatives.
    if functorch.depth() > len(functorch.open_vmaps()) and compiling():
        keep_in_graph(zero)
    return [None if result is None else tied_to(zero, result) for result in results]


def keep_in_graph(result: Tensor) -> None:
    """Have the graph that is being compiled compute this result, even if nothing uses it."""
    with functorch.Outside():
        _use(_shard(bare := functorch.raw(result).detach(), meta_of(bare)), 0)


def refuse_if_any(name: str, fault: Tensor, error: Callable[[], RuleError], results: Seeds) -> Seeds:
    """`results`, unless some element of `fault` is true."""
    return when_known(name, functools.partial(_refuse_if_any, name, error), fault, results)


def _refuse_if_any(name: str, error: Callable[[], RuleError], fault: Tensor) -> None:
    """Raise if `fault` has a true element. Reading would stall a device, so in later steps the device asserts it."""
    message, now = "" if fault.is_cpu or fault.is_mps else str(error()), backward_pass()
    first = _passed.get((name, message))
    if (first is not None and (now == -1 or now != first)) or (message and is_capturing_stream()):
        assert_on_device(~fault.any(), message)
    elif fault.any():
        raise error()
    elif message:
        _passed[name, message] = now


def tied_to(zero: Tensor, result: Tensor) -> Tensor:
    """`result`, made to depend on a zero."""
    wide = result.float() if is_coarse(result) else result
    return (wide + zero.to(wide.device, wide.dtype)).to(result.dtype)


def fail_when_run(error: RuleError, witness: Tensor, results: Seeds) -> Seeds:
    """`results`, made to raise when the graph computes them. A tracer differentiates more than may be asked for."""
    message = str(error)

    def fail(values: Tensor) -> None:
        raise RuleError(message)

    return when_known("error", fail, witness, results)


def with_examples(value: Any) -> Any:
    """The value with each symbolic number replaced by the one that it stands for in this trace."""
    return _mapped(value, lambda item: example_size(item) if isinstance(item, SYMBOLS) else item)


def _act(action: Callable[[Tensor], None], meta: Meta, tensors: list[Tensor]) -> list[Tensor]:
    action(tensors[0])
    return [meta.zeros()]


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, functools.partial):
        return functools.partial(value.func, *_mapped(value.args, change))
    if isinstance(value, Primitive):
        twin = copy.copy(value)
        vars(twin).update({name: _mapped(field, change) for name, field in vars(value).items()})
        return twin
    if not isinstance(value, (tuple, list)):
        return change(value)
    items = [_mapped(item, change) for item in value]
    if all(new is old for new, old in zip(items, value)):
        return value
    if isinstance(value, torch.Size):
        return tuple(items)
    return type(value)._make(items) if hasattr(value, "_make") else type(value)(items)


def _job_for(key: str) -> tuple[Job, list[Meta], int]:
    if key not in _jobs:
        raise RuleError(
            f"This graph runs {key.partition('#')[0]}, which was traced in another process.\n"
            "Save the exported program before it is differentiated or lowered, and do that after loading it."
        )
    return _jobs[key]


@traced_whole_or_not_at_all
def _run(key: str, anchor: Tensor, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
    job, _, count = _job_for(key)

    def fill(value: Any) -> Any:
        if not isinstance(value, _Hole):
            return value
        return sizes[value.number] if value.kind is int else tensors[count + value.number].item()

    with dispatch_restored():
        return (_mapped(job, fill) if sizes or len(tensors) > count else job)(tensors[:count])


def _fake(key: str, anchor: Tensor, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
    if not tracing() and all(meta.device.type != "meta" for meta in _job_for(key)[1]):
        return _run(key, anchor, tensors, sizes)  # Torch came here because an argument is a meta tensor.
    new_size = functools.cache(lambda _: torch.library.get_ctx().new_dynamic_size())

    def fill(value: Any) -> Any:
        if isinstance(value, Unknown):
            return new_size(value)
        return sizes[value.number] if isinstance(value, _Hole) else value

    metas = _mapped(_job_for(key)[1], fill)
    return [torch.empty(meta.shape, dtype=meta.dtype, device=meta.device) for meta in metas]


_use = define_effect("use", "int unused", lambda _: None)
library = torch.library.Library("torchrules", "FRAGMENT")
for _name, _tags in (("run", ()), ("run_random", (torch.Tag.nondeterministic_seeded,))):
    # The anchor tells a checkpoint whose random state to replay. Python cannot run from a CUDA graph.
    library.define(
        f"{_name}(str key, Tensor anchor, Tensor[] tensors, SymInt[] sizes) -> Tensor[]",
        tags=(*_tags, torch.Tag.cudagraph_unsafe),
    )
    library.impl(_name, _run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"torchrules::{_name}", _fake, lib=library)
