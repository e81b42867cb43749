"""Run a method a second time from other values, to see whether its result depends on them.

No op shows a number, a flag or an array being used, so nothing else can tell.
"""

import builtins
import contextlib
import contextvars
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrules._errors import RuleError
from torchrules._rule.primitives.announce import Quietly
from torchrules._rule.primitives.deferred import refuse_if_any
from torchrules._rule.primitives.primitive import Seeds
from torchrules._rule.primitives.transpose import differ
from torchrules._rule.reading.bytecode import is_same
from torchrules._rule.reading.definition import Method
from torchrules._rule.reading.places import Change, Entries, Items, Place, elements_of
from torchrules._rule.reading.reach import undone
from torchrules._rule.record import Record
from torchrules._rule.watching.draws import RandomState
from torchrules._rule.watching.run import MethodRun
from torchrules._structures.dtypes import is_inexact
from torchrules._torch import functorch
from torchrules._torch.compiler import tracing

#: One direction of a call's derivative: from the call, its saved tensors, the seeds and `needs`.
Direction = Callable[[Record, Sequence[Tensor], Seeds, Sequence[bool]], Seeds]


def second_run(work: Callable[[], Seeds], first: RandomState) -> Seeds | None:
    """What `work` gives with the draws that its first run had, or `None` if it raises."""
    latest = first.again()
    first.restore()
    try:
        with Quietly(), _muted():
            return work()
    except Exception:
        return None
    finally:
        latest.restore()


@contextlib.contextmanager
def _muted() -> Iterator[None]:
    """Drop what this thread prints and logs, which the first run has shown already."""
    threads = {threading.get_ident()}

    def unless_muted(show: Callable[..., None]) -> Callable[..., None]:
        return lambda *args, **kwargs: None if threading.get_ident() in threads else show(*args, **kwargs)

    with contextlib.ExitStack() as stack:
        stack.callback(threads.clear)  # Another thread's block may put these functions back later.
        outlets: list[tuple[Any, str]] = [(builtins, "print"), (logging.Logger, "handle")]
        for owner, name in outlets:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, unless_muted(getattr(owner, name)))
        yield


def refuse_if_different(results: Seeds, others: Seeds, refusal: Callable[[], RuleError]) -> Seeds:
    for own, other in zip(results, others):
        if own is not None and other is not None:
            # A device's atomic sums round otherwise in each run.
            eps = torch.finfo(own.dtype).eps if is_inexact(own) else 0
            fault = differ(own, other, eps ** (0.75 if own.is_cpu else 0.5))
            results = refuse_if_any("check of state", fault, refusal, results)
        elif own is not other:
            raise refusal()
    return results


@contextlib.contextmanager
def taken_back(run: MethodRun, changes: Sequence[Change]) -> Iterator[None]:
    """Take the changes back for a block, and undo all that the block changes."""
    tensors = [each for reach in run.reaches() for each in reach.tensors if functorch.level_of(each) == -1]
    others = [each for each in tensors if not any(each is own for own in run.given)]
    leaves = [
        each for each in (*others, *run.given) if each is not None and each.is_leaf and each.requires_grad
    ]
    gradients = [(leaf, leaf.grad) for leaf in leaves]
    with contextlib.ExitStack() as stack:
        stack.enter_context(
            undone(run.reaches(), [*(place for place, _, _ in changes), *elements_of(others)])
        )
        for leaf, gradient in gradients:
            stack.callback(setattr, leaf, "grad", gradient)
            leaf.grad = None if gradient is None else gradient.clone()
        for place, before, after in reversed(changes):
            place.patch(after, before)
        yield


class Trial(NamedTuple):
    """Surrounds a run of a method, which then finds these changes taken back."""

    changes: Sequence[Change]
    is_trial: bool = True

    def around(self, run: MethodRun) -> contextlib.AbstractContextManager[None]:
        return taken_back(run, self.changes)


def for_a_probe(call: Record, method: Method) -> Record:
    """The call, for a run on made-up values. Those must not stay in a warm start or a running scale."""
    return call if tracing() or call.is_pure(method) else call.replace(comparison=Trial(()))


def has_changed(place: Place, key: object, before: object) -> bool:
    """Whether the place, or its entry under `key`, differs in value from what it held."""
    now = place.read()
    if isinstance(place, Entries) and isinstance(before, dict):
        return (key in before) != (key in now) or not is_same(before.get(key), now.get(key))
    if isinstance(place, Items) and isinstance(before, list):
        return not is_same(tuple(before), tuple(now))
    return not place.same(before, now)


def name_of(path: str, place: Place, key: object) -> str:
    """A place in words. `path` leads to its owner, if that is part of an argument."""
    if path and place.cell is None:
        return f"`{path}{place.step(key) if isinstance(place, Entries) else ''}`"
    if isinstance(place.owner, contextvars.ContextVar):
        return f"`{place.owner.name}`"
    return f"`{key}`" if isinstance(key, str) else "a variable"
