"""A term was added to the loss after losing its graph."""

from collections.abc import Iterator

from torchrules.diagnostics._findings._analysis.ancestry import STOPS, ancestry, leaves_behind
from torchrules.diagnostics._findings._analysis.blame import Blame
from torchrules.diagnostics._findings._analysis.case import Case
from torchrules.diagnostics._findings._analysis.cut import Cut
from torchrules.diagnostics._findings._analysis.history import History
from torchrules.diagnostics._findings._analysis.terms import constant_terms, spine
from torchrules.diagnostics._findings._source.locations import locate
from torchrules.diagnostics._findings._source.stacks import caller_of_torch
from torchrules.diagnostics._findings._writing.cause import Cause
from torchrules.diagnostics._findings._writing.names import leaf_names, say
from torchrules.diagnostics._model import Finding
from torchrules.diagnostics._record.facts import Pass, Value


def check(case: Case) -> Iterator[Finding]:
    for during in case.passes:
        for term, total in constant_terms(during):
            cuts = _cuts_in(term, total, during, case)
            if cuts and _is_a_mistake(cuts[0], term, total):
                yield from _report(case.blame(cuts[0]), [cut.source for cut in cuts], total, during, case)


def _report(blame: Blame, sources: list[Value], total: Value, during: Pass, case: Case) -> Iterator[Finding]:
    trained = list(filter(case.is_trained, leaves_behind(*sources)))
    if not during.received.isdisjoint(trained):  # Otherwise this loss is for other parameters.
        yield CAUSE.finding(
            leaf_names(trained),
            f"a term of the loss is a constant: {say(trained, 'gets no gradient from it')}",
            blame.hint,
            blame.location,
            locate(total.site, "it goes into the loss here"),
            *blame.related,
            severity="warning",
        )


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
    is_stopped = cut.value.grad_off or cut.value.op in STOPS
    if is_stopped and (_is_a_target(cut) or _is_mirrored(cut)):
        return False
    return not (_is_a_baseline(cut, term, total) or _only_sets_the_value(cut) or _is_a_shift(cut))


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


def _only_sets_the_value(cut: Cut) -> bool:
    """`hard + soft - soft.detach()` and running means change the number that is reported, on purpose."""
    terms = {value for value in spine(cut.during) if not value.leaf}
    constants = (term for term, _ in constant_terms(cut.during) if not term.tracked)
    if any(not terms.isdisjoint(constant.parents) for constant in constants):
        return True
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
    printed and nothing else. The other terms still train the model, so there is no error.

    Add the tensor itself. If the term is only for the log, add it there.
    """,
    check=check,
)
