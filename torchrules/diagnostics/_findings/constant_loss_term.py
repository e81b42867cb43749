"""A term was added to the loss after losing its graph."""

from collections.abc import Iterator
from typing import NamedTuple

from torchrules.diagnostics._findings._analysis.ancestry import STOPS, ancestry, leaves_behind
from torchrules.diagnostics._findings._analysis.blame import Blame
from torchrules.diagnostics._findings._analysis.case import Case
from torchrules.diagnostics._findings._analysis.cut import Cut
from torchrules.diagnostics._findings._analysis.history import History
from torchrules.diagnostics._findings._analysis.terms import (
    constant_terms,
    flat_terms,
    spine,
    weighted_numbers,
)
from torchrules.diagnostics._findings._source.locations import locate
from torchrules.diagnostics._findings._source.stacks import caller_of_torch
from torchrules.diagnostics._findings._writing.cause import Cause
from torchrules.diagnostics._findings._writing.names import leaf_names, say
from torchrules.diagnostics._model import Finding
from torchrules.diagnostics._record.facts import Leaf, Pass, Value


class _Term(NamedTuple):
    blame: Blame
    #: What it would train, if it passed a gradient on.
    leaves: list[Leaf]
    #: The op that takes it into the loss.
    entry: Value


def check(case: Case) -> Iterator[Finding]:
    for during in case.passes:
        terms = (
            *_without_graph(during, case),
            *_under_a_learned_weight(during, case),
            *_without_slope(during),
        )
        for blame, leaves, entry in terms:
            trained = list(filter(case.is_trained, leaves))
            if during.received.isdisjoint(trained):
                continue  # This loss is for other parameters.
            yield CAUSE.finding(
                leaf_names(trained),
                f"a term of the loss is a constant: {say(trained, 'gets no gradient from it')}",
                blame.hint,
                blame.location,
                locate(entry.site, "it goes into the loss here"),
                *blame.related,
                severity="warning",
            )


def _without_graph(during: Pass, case: Case) -> Iterator[_Term]:
    for term, total in constant_terms(during):
        cuts = _cuts_in(term, total, during, case)
        if cuts and _is_a_mistake(cuts[0], term, total):
            yield _Term(case.blame(cuts[0]), leaves_behind(*(cut.source for cut in cuts)), total)


def _under_a_learned_weight(during: Pass, case: Case) -> Iterator[_Term]:
    """The weight still learns, which hides that the loss under it trains nothing."""
    for product in weighted_numbers(during):
        for cut in _cuts_in(product, product, during, case)[:1]:
            leaves = leaves_behind(cut.source)
            # A factor that comes from the model itself is a policy's score, or another loss that is rescaled.
            is_a_weight = set(leaves).isdisjoint(leaves_behind(product))
            # A Lagrange multiplier takes a number that another term or pass trains on.
            scalars = [each for each in ancestry([cut.source], lambda value, _: value.scalar) if each.scalar]
            trains_elsewhere = any(not each.reached.isdisjoint(scalars) for each in case.passes)
            if is_a_weight and not trains_elsewhere:
                yield _Term(case.blame(cut), leaves, product)


def _without_slope(during: Pass) -> Iterator[_Term]:
    for flat, total in flat_terms(during):
        if not _cancels_a_term(during):
            hint = f"compute this term from the values before {flat.op}, or use a straight-through estimator"
            blame = Blame(locate(flat.site, f"the derivative of {flat.op} is zero everywhere"), hint)
            yield _Term(blame, leaves_behind(flat), total)


def _cuts_in(term: Value, total: Value, during: Pass, case: Case) -> list[Cut]:
    """The likeliest, and then those that the same expression made, as in a loop over parameters."""
    start = _numbers_going_into(total, during, case) if term is total else [term]
    return History(during, case.links, start).likeliest_cuts() if start else []


def _numbers_going_into(total: Value, during: Pass, case: Case) -> list[Value]:
    if not _is_users(total):
        return []
    recent = (escape for escape in during.escapes if escape.epoch == total.epoch and _is_users(escape))
    return [escape for escape in recent if case.links.connects(escape, total)]


def _is_users(value: Value) -> bool:
    site = caller_of_torch(value.stack)
    return site is not None and site.whose == "user"


def _is_a_mistake(cut: Cut, term: Value, total: Value) -> bool:
    # A gradient is for missing-create-graph, and a number from an earlier step is a running statistic.
    if cut.value.derivative or cut.value.epoch != total.epoch or (cut.guessed and not term.foreign):
        return False
    # Added element by element, a constant is usually a target or an offset, unless it went round by Python.
    if not (term.scalar and total.scalar) and not _escapes_of(cut):
        return False
    if cut.is_deliberate and (_is_a_target(cut) or _is_mirrored(cut)):
        return False
    only_sets_the_value = _cancels_a_term(cut.during) or _repeats_a_term(cut)
    return not (only_sets_the_value or _is_a_baseline(cut, term, total) or _is_a_shift(cut))


def _escapes_of(cut: Cut) -> list[Value]:
    return [value for value in cut.path if value in cut.during.escapes]


def _is_a_baseline(cut: Cut, term: Value, total: Value) -> bool:
    """A baseline is subtracted, and is meant to be a constant. Detached with a weight, it is a bonus."""
    is_plainly_detached = cut.value.op == "detach" and "mul" not in term.op
    return "sub" in total.op and (is_plainly_detached or cut.value.grad_off is not None)


def _is_a_target(cut: Cut) -> bool:
    """Another term rightly uses it as a constant, as a cross-entropy does whose target's entropy is added."""
    stopped = {value for value in cut.path if not value.tracked}
    inside = cut.during.reached - set(spine(cut.during, per_sample=True))
    weighted = (value for value in cut.during.reached if "mul" in value.op)
    return any(not stopped.isdisjoint(value.parents) for value in (*inside, *weighted) if not value.leaf)


def _is_mirrored(cut: Cut) -> bool:
    """Of `f(a, b.detach()) + f(a.detach(), b)`, one half is a constant whenever its side is not trained."""

    def without_stops(value: Value) -> tuple[str, frozenset[Value]]:
        sides = (each.parents[0] if each.op in STOPS and each.parents else each for each in value.parents)
        return value.op, frozenset(sides)

    halves = {
        without_stops(value) for value in cut.path[1:] if not value.tracked and len(set(value.parents)) > 1
    }
    return any(without_stops(value) in halves for value in cut.during.reached)


def _cancels_a_term(during: Pass) -> bool:
    """`hard + soft - soft.detach()` changes the number that is reported, on purpose."""
    terms = {value for value in spine(during) if not value.leaf}
    return any(not terms.isdisjoint(term.parents) for term, _ in constant_terms(during) if not term.tracked)


def _repeats_a_term(cut: Cut) -> bool:
    """It is computed from a term that is in the loss already, as a running mean is."""
    terms = {value for value in spine(cut.during) if not value.leaf}
    scalars = ancestry([cut.source], lambda value, _: value.scalar)
    return any(value in terms and value.serial < cut.value.serial for value in scalars)


def _is_a_shift(cut: Cut) -> bool:
    """A stable log-sum-exp takes the maximum out inside and adds it back outside, as a density does its scale."""
    escapes = _escapes_of(cut)

    def takes_it(value: Value) -> bool:
        as_a_number = value.foreign == "number" and any(cut.links.connects(each, value) for each in escapes)
        return as_a_number or cut.value in value.parents

    inside = cut.during.reached - set(spine(cut.during))
    return any(takes_it(value) for value in inside if "sub" in value.op or "div" in value.op)


CAUSE = Cause(
    "constant-loss-term",
    "grad-wrong",
    "A term is added to the loss after it has lost its graph.",
    """
    A term that went through `.item()`, `.data`, NumPy or `torch.tensor(...)` changes the number that is
    printed and nothing else. The other terms still train the model, so there is no error. The same goes for
    a term that is computed only from `argmax`, comparisons or `round`, such as a count or a hard Dice score.

    Add the tensor itself. If the term is only for the log, add it there.
    """,
    check=check,
)
