"""Cuts that a weight penalty hides, by giving every parameter some gradient."""

from collections.abc import Iterator
from dataclasses import replace

from torchrules.diagnostics._findings._analysis.ancestry import leaves_behind, leaves_used_by
from torchrules.diagnostics._findings._analysis.case import Case
from torchrules.diagnostics._findings._analysis.cut import Cut
from torchrules.diagnostics._record.facts import Leaf

_NORMS = frozenset({"pow", "__pow__", "square", "abs", "norm", "linalg_norm", "linalg_vector_norm"})


def cuts_hidden_by_a_penalty(case: Case) -> Iterator[Cut]:
    waiting = _only_penalised(case)
    for during in reversed(case.passes):
        if not waiting:
            return
        for cut in case.history(during).all_cuts():
            if cut.source in during.reached or cut.guessed:
                continue
            if leaves := [leaf for leaf in leaves_behind(cut.source) if leaf in waiting]:
                waiting.difference_update(leaves)
                yield replace(cut, leaves=leaves)


def _only_penalised(case: Case) -> set[Leaf]:
    """The trained weights of layers that ran, which losses reach only by a norm taken outside the layer."""
    penalised: set[Leaf] = set()
    used: set[Leaf] = set()
    for during in case.training:
        for value in during.reached:
            for leaf in leaves_used_by(value):
                outside = leaf.owner is not None and leaf.owner.calls and value.module is not leaf.owner
                (penalised if outside and value.op in _NORMS else used).add(leaf)
    return set(filter(case.is_trained, penalised - used))
