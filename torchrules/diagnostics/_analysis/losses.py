"""The terms of sums, above all of the sum that is a loss."""

from collections.abc import Hashable, Iterable

from torchrules.diagnostics._analysis.cuts import Cut
from torchrules.diagnostics._analysis.escapes import SourceLinks
from torchrules.diagnostics._analysis.graph import (
    STOPS,
    ancestry,
    by_age,
    connected,
    is_connected,
    parameters_used_by,
    tracked_parents,
)
from torchrules.diagnostics._record.facts import Pass, Value
from torchrules.diagnostics._record.loss_terms import split_loss
from torchrules.diagnostics._record.op_kinds import JOINS, SCALINGS, SUMS

_PRODUCTS = frozenset({"mul", "div", "__rdiv__", "__rtruediv__"})
#: How many scalings of a term are looked through, for the tensor that it starts from.
_MOST_SCALINGS = 4
_MANY_BATCHES = 4


def summands(during: Pass, *, per_sample: bool = False) -> list[Value]:
    """The loss and the scalars that it is a weighted sum of. With `per_sample`, vectors of losses too."""

    def is_term(value: Value, parent: Value) -> bool:
        right_shape = per_sample or parent.scalar or parent.op in JOINS
        return right_shape and is_connected(value, parent) and (value.op in SUMS or _is_scaling(value))

    return ancestry([root for root in during.roots if root.tracked and root.scalar], is_term)


def constant_terms(during: Pass) -> list[tuple[Value, Value]]:
    """The terms that pass no gradient on, each with its sum. A Python number has no value, so its sum stands in."""
    found = []
    for total in summands(during, per_sample=True):
        if total.op in SUMS:
            if total.foreign:
                found.append((total, total))
            found += [(term, total) for term in total.parents if _is_constant(term)]
    return found


def weighted_numbers(during: Pass) -> list[Value]:
    """Terms that are a Python number under a learned weight, beside others that weight a tensor in the same way."""
    products = [value for value in summands(during) if value.op in _PRODUCTS and value.scalar]
    of_tensors = [product for product in products if len(tracked_parents(product)) == 2]
    weights = {_ops_of(factor) for product in of_tensors for factor in product.parents}
    of_numbers = [
        product for product in products if product.foreign == "number" and len(product.parents) == 1
    ]
    return [product for product in of_numbers if _ops_of(product.parents[0]) in weights]


def _ops_of(weight: Value) -> tuple[str, tuple[str, ...]]:
    """The ops that computed a weight, which are the same for `exp(-s[0])` and `exp(-s[1])`."""
    return weight.op, tuple(parent.op for parent in weight.parents)


def numbers_in(total: Value, during: Pass, links: SourceLinks) -> list[Value]:
    """The values that left torch to make the Python number in this sum or product."""
    return [
        each
        for each in during.escapes
        if each.epoch == total.epoch and links.connects(each, total, surely=True)
    ]


def has_another_effect(cut: Cut) -> bool:
    """Whether the stopped value, or another copy of it, also goes into the loss where it shapes a gradient.

    That is so for a target whose entropy is added, and for the maximum that a stable log-sum-exp adds back.
    """
    during = cut.during
    stopped = {_unstopped(value) for value in cut.path if not value.tracked}
    escapes = [value for value in cut.path if value in during.escapes]
    terms, scalar_terms = set(summands(during, per_sample=True)), set(summands(during))
    for value in during.reached:
        if value.leaf or (value in terms and value.op in SUMS):
            continue
        if any(_unstopped(each) in stopped for each in value.parents if not each.tracked):
            return True
        takes_a_number = value.foreign == "number" and value not in scalar_terms and value not in cut.path
        if takes_a_number and any(cut.links.connects(escape, value) for escape in escapes):
            return True
    return False


def _unstopped(value: Value) -> Value:
    while value.op in STOPS and value.parents:
        value = value.parents[0]
    return value


def is_also_trained_on(value: Value, passes: Iterable[Pass]) -> bool:
    """Whether the value, or a part of the sum that it is, is also a term of some loss with its graph."""
    parts = ancestry(
        [value], lambda each, parent: parent.scalar == value.scalar and each.op in SUMS | SCALINGS
    )
    own = {each for each in parts if not each.leaf}
    return any(
        not own.isdisjoint(each.reached if value.scalar else summands(each, per_sample=True))
        for each in passes
    )


def has_a_twin(term: Value, during: Pass) -> bool:
    """Whether the loss also holds the term's ops on the same leaves, with a graph. Stops are ignored."""
    forms: dict[Hashable, int] = {}
    form_of: dict[Value, int] = {}
    for value in sorted(ancestry(during.roots), key=by_age):
        parents = [form_of[parent] for parent in value.parents if parent.live and parent in form_of]
        if len(parents) == 1 and not value.leaf and value.op in STOPS | SCALINGS:
            form_of[value] = parents[0]
        else:
            form_of[value] = forms.setdefault(value.leaf or (value.op, frozenset(parents)), len(forms))
    return any(
        form_of.get(each, -1) == form_of.get(term)
        for each in summands(during, per_sample=True)
        if not each.leaf
    )


def _cancelled_terms(during: Pass) -> list[Value]:
    """The terms from which a detached copy is subtracted, as `soft` in `hard + soft - soft.detach()`."""
    terms = {value for value in summands(during) if not value.leaf}
    copies = (term for term, _ in constant_terms(during) if not term.tracked)
    return [
        each
        for each in ancestry(copies, lambda value, _: not value.tracked and value.scalar)
        if each in terms
    ]


def is_an_estimate(during: Pass, *, has_derivative: bool) -> bool:
    """Whether another term supplies the gradient of a constant one, as in `hard + soft - soft.detach()`."""
    cancelled = _cancelled_terms(during)
    if not cancelled or not has_derivative:
        return bool(cancelled)
    terms, estimators = summands(during), set(ancestry(cancelled))
    return all(each in estimators or not set(terms).isdisjoint(each.parents) for each in terms)


def _is_scaling(value: Value) -> bool:
    return value.op in SCALINGS and len(tracked_parents(value)) == 1


def _is_constant(term: Value) -> bool:
    """Whether the term has no graph, or only one that starts at a tensor made for this step."""
    for _ in range(_MOST_SCALINGS):
        if not term.tracked or term.leaf or not _is_scaling(term):
            break
        (term,) = tracked_parents(term)
    made_on_the_spot = term.leaf is not None and not term.leaf.optimizers and term.leaf.gradients.times <= 1
    return not term.tracked or made_on_the_spot


def repeated_forward_passes(total: Value) -> list[Value]:
    """The terms of a sum that one line computed from several runs of a model, with graphs that no backward used."""
    parts = [part.value for part in split_loss([total]) if part.value.tracked]
    if len(parts) < _MANY_BATCHES or any(part.site is not parts[0].site or part.backprop for part in parts):
        return []
    first, last = (
        {each for each in connected([part]) if each.module and parameters_used_by(each)}
        for part in (parts[0], parts[-1])
    )
    is_run_again = (
        first and first.isdisjoint(last) and {each.module for each in first} == {each.module for each in last}
    )
    return parts if is_run_again else []
