"""A term was added to the loss after losing its graph."""

from collections.abc import Iterator

from torchrules.diagnostics._findings._shared.case import Case
from torchrules.diagnostics._findings._shared.cause import Cause
from torchrules.diagnostics._findings._shared.history import Cut, History, ancestry, leaves_behind
from torchrules.diagnostics._findings._shared.source import locate
from torchrules.diagnostics._findings._shared.terms import constant_terms, spine
from torchrules.diagnostics._findings._shared.wording import leaf_names, phrase
from torchrules.diagnostics._model import Finding
from torchrules.diagnostics._record.facts import Pass, Value

_STOPS = ("detach", "data")


def check(case: Case) -> Iterator[Finding]:
    for during in case.passes:
        for term, total in constant_terms(during):
            cuts = _cuts_in(term, total, during, case)
            if not cuts or not _is_a_mistake(cuts[0], term, total, case):
                continue
            cut = cuts[0]
            behind = leaves_behind(*(each.source for each in cuts))
            trained = [leaf for leaf in dict.fromkeys(behind) if case.is_trained(leaf)]
            _, blame = case.blame(cut)
            # A baseline is subtracted, and is meant to be a constant. Detached with a weight, it is a bonus.
            stopped = cut.value.grad_off or (cut.value.op == "detach" and "mul" not in term.op)
            is_baseline = stopped and "sub" in total.op
            if is_baseline or during.received.isdisjoint(trained):
                continue
            yield CAUSE.finding(
                leaf_names(trained),
                "a term of the loss is a constant: "
                + phrase(trained, "gets no gradient from it", "get no gradient from it"),
                blame.hint.partition("; to freeze")[0],
                blame.location,
                locate(total.site, "it is added to the loss here"),
                *blame.related,
                severity="warning",
            )


def _cuts_in(term: Value, total: Value, during: Pass, case: Case) -> list[Cut]:
    """The likeliest, and then those that the same expression made, as in a loop over parameters."""
    if term is total:
        escapes = [
            each
            for each in during.escapes
            if each.epoch == total.epoch and _is_users(each) and _is_users(total)
        ]
        start = [escape for escape in escapes if case.links.connects(escape, total)]
    else:
        start = [term]
    return History(during, case.links, start).likeliest_cuts() if start else []


def _is_a_mistake(cut: Cut, term: Value, total: Value, case: Case) -> bool:
    during = cut.during
    if cut.value.derivative or cut.value.epoch != total.epoch or (cut.guessed and not term.foreign):
        return False
    # Added element by element, a constant is usually a target or an offset, unless it went round by Python.
    if not (term.scalar and total.scalar) and not any(value in during.escapes for value in cut.path):
        return False
    if (cut.value.grad_off or cut.value.op in _STOPS) and (_is_a_target(cut) or _is_mirrored(cut)):
        return False
    return not (_only_sets_the_value(cut, during) or _is_a_shift(cut, during, case))


def _is_a_target(cut: Cut) -> bool:
    """Another term rightly uses it as a constant, as a cross-entropy does whose target's entropy is added."""
    stopped = {value for value in cut.path if not value.tracked}
    inside = cut.during.reached - set(spine(cut.during, per_sample=True))
    weighted = (value for value in cut.during.reached if "mul" in value.op)
    return any(not stopped.isdisjoint(value.parents) for value in (*inside, *weighted) if not value.leaf)


def _is_mirrored(cut: Cut) -> bool:
    """Of `f(a, b.detach()) + f(a.detach(), b)`, one half is a constant whenever its side is not trained."""

    def shape(value: Value) -> tuple[str, frozenset[Value]]:
        sides = (each.parents[0] if each.op in _STOPS and each.parents else each for each in value.parents)
        return value.op, frozenset(sides)

    halves = {shape(value) for value in cut.path[1:] if not value.tracked and len(set(value.parents)) > 1}
    return any(shape(value) in halves for value in cut.during.reached)


def _only_sets_the_value(cut: Cut, during: Pass) -> bool:
    """`hard + soft - soft.detach()` and running means change the number that is reported, on purpose."""
    terms = {value for value in spine(during) if not value.leaf}
    if any(not terms.isdisjoint(term.parents) for term, _ in constant_terms(during) if not term.tracked):
        return True
    scalars = ancestry([cut.source], lambda value, _: value.scalar)
    return any(value in terms and value.serial < cut.value.serial for value in scalars)


def _is_a_shift(cut: Cut, during: Pass, case: Case) -> bool:
    """A stable log-sum-exp takes the maximum out inside and adds it back outside, as a density does its scale."""
    inside = during.reached - set(spine(during))
    escapes = [value for value in cut.path if value in during.escapes]
    return any(
        cut.value in value.parents
        or (value.foreign == "number" and any(case.links.connects(escape, value) for escape in escapes))
        for value in inside
        if "sub" in value.op or "div" in value.op
    )


def _is_users(value: Value) -> bool:
    return next((site.whose for site in value.stack if site.whose != "torch"), None) == "user"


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
