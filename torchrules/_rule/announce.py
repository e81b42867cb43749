"""Tell the observers that a rule ran."""

import functools
from collections.abc import Callable

from torch import Tensor

from torchrules import _events
from torchrules._rule.deferred import when_known
from torchrules._rule.primitive import Seeds
from torchrules._torch.compiler import tracing


def announced(rule: type, mode: _events.Mode, work: Callable[[], Seeds]) -> Seeds:
    if tracing():
        results = work()
        witness = next((result for result in results if result is not None), None)
        if witness is None or not _events.counting_compiled:
            return results
        return when_known(
            f"count of {rule.__name__}", functools.partial(_count, rule, mode), witness, results
        )
    for observer in _events.observers:
        observer.ran(rule, mode)
        if mode in ("vjp", "jvp"):
            work = functools.partial(observer.derive, rule, mode, work)
    return work()


def _count(rule: type, mode: _events.Mode, witness: Tensor) -> None:
    for observer in _events.observers:
        observer.ran(rule, mode)
