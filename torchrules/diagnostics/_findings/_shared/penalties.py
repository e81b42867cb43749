"""Cuts that a weight penalty hides, by giving every parameter some gradient."""

from collections.abc import Iterator

from torchrules.diagnostics._findings._shared.case import Case
from torchrules.diagnostics._findings._shared.history import leaves_behind
from torchrules.diagnostics._findings._shared.wording import backward_ran_at, leaf_names, phrase
from torchrules.diagnostics._model import Finding
from torchrules.diagnostics._record.facts import Leaf

_NORMS = frozenset({"pow", "__pow__", "square", "abs", "norm", "linalg_norm", "linalg_vector_norm"})


def hidden_cut_findings(case: Case) -> Iterator[Finding]:
    waiting = _only_penalised(case)
    for during in reversed(case.passes):
        for cut in case.history(during).all_cuts() if waiting else ():
            if cut.source in during.reached or cut.guessed:
                continue
            cut.leaves = [leaf for leaf in leaves_behind(cut.source) if leaf in waiting]
            if not cut.leaves:
                continue
            waiting.difference_update(cut.leaves)
            case.claimed.update(cut.leaves)
            cause, blame = case.blame(cut)
            yield cause.finding(
                leaf_names(cut.leaves),
                phrase(
                    cut.leaves, "is trained only by a weight penalty", "are trained only by a weight penalty"
                ),
                blame.hint,
                blame.location,
                *blame.related,
                backward_ran_at(during),
                severity="note" if blame.excuse else "warning",
                evidence=[blame.excuse],
            )


def _only_penalised(case: Case) -> set[Leaf]:
    """The trained weights of layers that ran, which losses reach only by a norm taken outside the layer."""
    penalised: set[Leaf] = set()
    used: set[Leaf] = set()
    for value in (value for during in case.passes for value in during.reached):
        for leaf in (parent.leaf for parent in value.parents if parent.leaf):
            outside = leaf.owner is not None and leaf.owner.calls and value.module is not leaf.owner
            (penalised if outside and value.op in _NORMS else used).add(leaf)
    return set(case.unclaimed(leaf for leaf in penalised - used if case.is_trained(leaf)))
