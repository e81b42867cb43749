"""The terms that are added together to make a loss."""

from torchrules.diagnostics._findings._analysis.ancestry import ancestry, is_connected, tracked_parents
from torchrules.diagnostics._record.facts import Pass, Value

_JOINS = frozenset({"stack", "cat"})
_SUMS = _JOINS | {"add", "add_", "__iadd__", "__radd__", "sub", "sub_", "__isub__", "rsub", "__rsub__"}
_SCALINGS = frozenset(
    {"mul", "mul_", "div", "div_", "neg", "mean", "sum", "to", "float", "squeeze", "view", "reshape", "clone"}
)
#: How many scalings of a term are looked through, for the tensor that it starts from.
_MOST_SCALINGS = 4


def spine(during: Pass, *, per_sample: bool = False) -> list[Value]:
    """The loss, and the scalars that it is a weighted sum of; if `per_sample`, vectors of losses too."""

    def is_term(value: Value, parent: Value) -> bool:
        right_shape = per_sample or parent.scalar or parent.op in _JOINS
        return right_shape and is_connected(value, parent) and (value.op in _SUMS or _is_scaling(value))

    return ancestry([root for root in during.roots if root.tracked and root.scalar], is_term)


def constant_terms(during: Pass) -> list[tuple[Value, Value]]:
    """Terms that pass no gradient on, each with its sum. Where the term is a Python number, both are the sum."""
    found = []
    for total in spine(during, per_sample=True):
        is_residual = not total.scalar and "sub" in total.op
        if total.op in _SUMS and not is_residual:
            if total.foreign:
                found.append((total, total))
            found += [(term, total) for term in total.parents if _is_constant(term)]
    return found


def _is_scaling(value: Value) -> bool:
    return value.op in _SCALINGS and len(tracked_parents(value)) == 1


def _is_constant(term: Value) -> bool:
    """It has no graph, or only one that starts at a tensor made on the spot."""
    for _ in range(_MOST_SCALINGS):
        if not term.tracked or term.leaf or not _is_scaling(term):
            break
        (term,) = tracked_parents(term)
    made_on_the_spot = term.leaf is not None and not term.leaf.optimizers and term.leaf.receipts <= 1
    return not term.tracked or made_on_the_spot
