"""The log that rules keep in a checkpoint's first run, and find again when it recomputes."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Hashable, Iterator
from typing import Any

from torch import Tensor

from torchrules._rule.reading.places import Generator
from torchrules._rule.record import Effects
from torchrules._torch import functorch, replays
from torchrules._torch.eager import tangents_enabled
from torchrules._torch.probes import unobserved
from torchrules._torch.saved_hooks import is_checkpointing, top_hooks

_LOG = "_torchrules_log"


@dataclasses.dataclass
class Log:
    """What rules did in one checkpoint's first run."""

    #: For each generator, its states before each draw, and apart from those its states at the start of each call.
    draws: dict[Any, list[Any]] = dataclasses.field(default_factory=dict)
    #: For each form of call that changed state, the fingerprints of the inputs and results of each.
    calls: dict[tuple[Any, ...], list[tuple[Tensor, Tensor]]] = dataclasses.field(default_factory=dict)
    #: For each rule and count of constants, the distinct options and settings that it was made with.
    values: dict[Hashable, dict[Any, tuple[list[Any], Any]]] = dataclasses.field(default_factory=dict)
    #: For each rule, the effects of its calls that left tensors outside their results.
    effects: dict[Hashable, list[Effects]] = dataclasses.field(default_factory=dict)


class _Recomputation(threading.local):
    #: While a checkpoint recomputes, its log, less the draws that have been repeated.
    log: Log | None = None


recomputation = _Recomputation()


def open_logs() -> list[Log]:
    """The log of each checkpoint whose first run this thread is inside."""
    sites = replays.open_checkpoints()
    for site in (site for site in sites if not hasattr(site, _LOG)):
        setattr(site, _LOG, log := Log())
        replays.recompute_within(site, functools.partial(recomputing, log))
    return [getattr(site, _LOG) for site in sites]


@contextlib.contextmanager
def recomputing(log: Log) -> Iterator[None]:
    """Surround a recomputation, which leaves the generators as it found them."""
    draws = {key: list(states) for key, states in log.draws.items()}
    with functorch.Outside(), unobserved():
        latest = [(place := Generator(source, source), place.read()) for source, _ in draws]
    outer, recomputation.log = recomputation.log, dataclasses.replace(log, draws=draws)
    try:
        yield
    finally:
        recomputation.log = outer
        with functorch.Outside(), unobserved():
            for place, state in latest:
                place.write(state)


def join_effects(rule: Hashable, effects: Effects) -> None:
    """Count what a recomputation leaves as left by the first run, whose derivative will find it in that place."""
    for first in recomputation.log.effects.get(rule, ()) if recomputation.log else ():
        first.side_doors = [*first.side_doors, *effects.side_doors]
        first.left, first.cached = [*first.left, *effects.left], [*first.cached, *effects.cached]
    for log in open_logs():
        log.effects.setdefault(rule, []).append(effects)


def is_checkpointed() -> bool:
    """A quick test that is false only outside both runs of any checkpoint. A Function switches tangents off."""
    return (
        recomputation.log is not None
        or not tangents_enabled()
        or (top_hooks() is not None and is_checkpointing())
    )
