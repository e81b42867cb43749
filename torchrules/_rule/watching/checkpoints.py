"""What a checkpoint's first run of a `forward` leaves for its recomputation, and the check that the two agree."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torchrules._errors import RuleError
from torchrules._rule.primitives.deferred import refuse_if_any
from torchrules._rule.reading.slots import CONSTANT_TYPES, meta_of
from torchrules._rule.watching.memory import column_sums
from torchrules._rule.watching.run import MethodRun
from torchrules._torch import eager, functorch, replays
from torchrules._torch.compiler import tracing
from torchrules._torch.probes import unobserved

_LOG = "_torchrules_log"


@dataclasses.dataclass
class Log:
    """What rules did in one checkpoint's first run."""

    #: For each generator, the states that it was drawn from.
    draws: dict[Any, list[Any]] = dataclasses.field(default_factory=dict)
    #: For each form of call that changed state, the fingerprints of the inputs and results of each.
    calls: dict[Hashable, list[tuple[Tensor, Tensor]]] = dataclasses.field(default_factory=dict)


class _Recomputation(threading.local):
    #: While a checkpoint recomputes, its log, less the draws that have been repeated.
    log: Log | None = None


recomputation = _Recomputation()


def open_logs() -> list[Log]:
    """The log of each checkpoint whose first run this thread is inside."""
    sites = replays.open_checkpoints()
    for site in (site for site in sites if not hasattr(site, _LOG)):
        setattr(site, _LOG, log := Log())
        replays.recompute_within(site, functools.partial(_recomputing, log))
    return [getattr(site, _LOG) for site in sites]


@contextlib.contextmanager
def _recomputing(log: Log) -> Iterator[None]:
    draws = {source: list(states) for source, states in log.draws.items()}
    outer, recomputation.log = recomputation.log, Log(draws, log.calls)
    try:
        yield
    finally:
        recomputation.log = outer


def check_recomputation(run: MethodRun, results: Sequence[Tensor]) -> None:
    """Raise if a `forward` that changed state in a checkpoint's first run now gives other results for those inputs."""
    earlier = recomputation.log.calls if recomputation.log else {}
    if not (earlier or run.changes_state) or functorch.depth() or tracing():
        return
    logs = open_logs() if run.changes_state and replays.may_be_checkpointed() else []
    if not (earlier or logs):
        return
    call = run.call
    bare = [slot.start for each in call.slots for slot in each.parts() if slot.kind == "tensor"]
    given = [run.tensors[at] for at in bare if at not in call.writable]
    constants = [s.rest for s in call.slots if s.kind == "constant" and type(s.rest) in CONSTANT_TYPES]
    weights = [id(each) for each in call.leaves if isinstance(each, torch.nn.Parameter)]
    form = call.definition, *constants, *weights, *map(meta_of, (*given, *results))
    with unobserved():
        prints = _fingerprint(given), _fingerprint(results)
        if form in earlier and len(prints[1]):
            eps = max(
                torch.finfo(each.dtype).eps
                for each in results
                if each.is_floating_point() or each.is_complex()
            )
            inputs, outputs = (
                _are_close(torch.stack(firsts), own, eps**0.5)
                for firsts, own in zip(zip(*earlier[form]), prints)
            )
            inputs = inputs.to(outputs.device)
            fault = inputs.any() & ~(inputs & outputs).any()
            refuse_if_any("recomputation", fault, functools.partial(_refusal, run), [])
    for log in logs:
        log.calls.setdefault(form, []).append(prints)


def _fingerprint(tensors: Sequence[Tensor]) -> Tensor:
    parts = []
    for tensor in (each for each in tensors if eager.has_storage(each) and each.layout is torch.strided):
        flat = tensor.detach().reshape(-1)
        flat = torch.view_as_real(flat.resolve_conj()).reshape(-1) if flat.is_complex() else flat
        parts.append(column_sums(flat, torch.float32))
    return torch.cat([part.to(parts[0].device) for part in parts]) if parts else torch.zeros(0)


def _are_close(rows: Tensor, row: Tensor, tolerance: float) -> Tensor:
    return ~((rows - row).abs().sum(1) > tolerance * (rows.abs().sum(1) + row.abs().sum()))


def _refusal(run: MethodRun) -> RuleError:
    return run.call.definition.error(
        run.method,
        "gave other results when a checkpoint ran it again, since it reads state that its first run changed.",
        "Update that state outside the checkpoint, and pass the rule the value that it should use.",
    )
