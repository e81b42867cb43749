"""Tell the observers that a rule ran."""

import functools
import threading
from collections.abc import Callable

from torch import Tensor

from torchrules import _events
from torchrules._rule.primitives.deferred import when_known
from torchrules._rule.primitives.primitive import Seeds
from torchrules._torch.compiler import tracing


class _Here(threading.local):
    #: True while the library runs the user's code for its own ends, which no observer should count.
    quiet = False


here = _Here()


class Quietly:
    """A block in which no run of a rule is announced."""

    def __enter__(self) -> None:
        self._before, here.quiet = here.quiet, True

    def __exit__(self, *error: object) -> None:
        here.quiet = self._before


def announce(rule: type, mode: _events.Mode) -> None:
    for observer in _events.observers:
        observer.ran(rule, mode)


def announced(rule: type, mode: _events.Mode, work: Callable[[], Seeds], outputs: Callable[[], int]) -> Seeds:
    """Do `work`, and announce it as a run. In a graph the count is tied to its results, or to `forward`'s outputs."""
    if tracing():
        results = work()
        count = outputs() if mode in ("forward", "vmap") else len(results)
        witness = next((result for result in results if result is not None), None)
        if witness is None or not _events.counting_compiled:
            return results
        action = functools.partial(_count, rule, mode)
        return [*when_known(f"count of {rule.__name__}", action, witness, results[:count]), *results[count:]]
    announce(rule, mode)
    return work()


def announced_in_passing(rule: type, mode: _events.Mode) -> bool:
    """Announce a run of the fast path, and return true; unless only the general path can serve the observers."""
    observers = _events.observers
    for observer in observers:
        if observer.surrounds:
            return False
    if here.quiet or tracing():
        return False
    for observer in observers:
        observer.ran(rule, mode)
    return True


def _count(rule: type, mode: _events.Mode, witness: Tensor) -> None:
    announce(rule, mode)
