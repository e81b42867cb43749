"""The terms that are added together to make a loss."""

from torchrules.diagnostics._findings._shared.history import ancestry, is_connected
from torchrules.diagnostics._record.facts import Pass, Value

_SUMS = frozenset(
    {"add", "add_", "__iadd__", "__radd__", "sub", "sub_", "__isub__", "rsub", "__rsub__", "stack", "cat"}
)
_SCALINGS = frozenset(
    {"mul", "mul_", "div", "div_", "neg", "mean", "sum", "to", "float", "squeeze", "view", "reshape", "clone"}
)


def spine(during: Pass, *, per_sample: bool = False) -> list[Value]:
    """The loss, and the scalars that it is a weighted sum of; if `per_sample`, vectors of losses too."""

    def is_term(value: Value, parent: Value) -> bool:
        if not is_connected(value, parent) or not (
            per_sample or parent.scalar or parent.op in ("stack", "cat")
        ):
            return False
        return value.op in _SUMS or (
            value.op in _SCALINGS and sum(each.tracked for each in value.parents) == 1
        )

    return ancestry([root for root in during.roots if root.tracked and root.scalar], is_term)


def constant_terms(during: Pass) -> list[tuple[Value, Value]]:
    """Terms that pass no gradient on, each with its sum. Where the term is a Python number, both are the sum."""
    found = []
    for value in spine(during, per_sample=True):
        if value.op in _SUMS and (value.scalar or "sub" not in value.op):
            if value.foreign:
                found.append((value, value))
            found += [(term, value) for term in value.parents if _is_constant(term)]
    return found


def _is_constant(term: Value) -> bool:
    """It has no graph, or only one that starts at a tensor made on the spot."""
    for _ in range(4):
        tracked = [parent for parent in term.parents if parent.tracked]
        if not term.tracked or term.leaf or len(tracked) != 1 or term.op not in _SCALINGS:
            break
        term = tracked[0]
    return not term.tracked or (
        term.leaf is not None and not term.leaf.optimizers and term.leaf.receipts <= 1
    )
