"""Refuse a write that parts a rule's result from its input, where the op that it replaces gives a view."""

import threading
import weakref
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from torchrules._errors import RuleError
from torchrules._rule.watching.memory import aliases, base_of
from torchrules._torch import dynamo, eager, functorch
from torchrules._torch.probes import unobserved
from torchrules._torch.reflection import untraced


class _Copy(NamedTuple):
    """A result that stands for a view of `base`. Each is held weakly, with its version."""

    result: weakref.ref[Tensor]
    base: weakref.ref[Tensor]
    versions: list[int]
    #: The start of an error.
    who: str


class _Copies(threading.local):
    live: Sequence[_Copy] = ()


_copies = _Copies()


def note_copies(who: str, base: Tensor, views: list[Tensor], results: list[Tensor], in_graph: bool) -> None:
    """Note each result that is not in the memory of `base`, though the op's own is."""
    with unobserved():
        for view, result in zip(views, results):
            if aliases(view, base) and not aliases(result, base):
                if in_graph and dynamo.graph_may_break():  # The copy may leave the graph.
                    dynamo.break_graph(
                        f"{who}, which gives a view", "A graph would hold a copy in its place."
                    )
                pair = [base_of(functorch.raw(each)) for each in (result, base)]
                copy = _Copy(weakref.ref(pair[0]), weakref.ref(pair[1]), eager.versions(pair), who)
                _copies.live = [*_copies.live, copy]


def refuse_parted(operands: list[Tensor]) -> None:
    """Raise if an op has just written to such a result, or has used one whose base was written to."""
    if who := untraced(_parted, operands):
        raise RuleError(
            f"{who}, but gives a copy here where that op gives a view, and one of the two has been changed in "
            "place.\nUse the out-of-place op for that change, or leave this call out with when=."
        )


def _parted(operands: list[Tensor]) -> str | None:
    held = [(each, each.result(), each.base()) for each in _copies.live]
    live = [(each, result, base) for each, result, base in held if result is not None and base is not None]
    _copies.live = [each for each, _, _ in live]
    with unobserved():
        for copy, result, base in live:
            versions = eager.versions([result, base])
            # Dynamo may not offer the write itself.
            stale = [result] * (versions != copy.versions) + [base] * (versions[0] != copy.versions[0])
            if any(aliases(each, other) for each in operands for other in stale):
                return copy.who
    return None
