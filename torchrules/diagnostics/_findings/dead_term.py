"""A term of the loss has a graph, and trains nothing.

The doctor follows each term's own gradient. It is dead if that becomes zero on every way to a trained tensor, as the
second derivative of a ReLU network does; if the term's value never changes while its inputs do; or if all that it
reaches is cleared before any step. The other terms still train the model, so there is no error.

A term that is weighted by zero, or a hinge that is satisfied, is not reported.
"""

from dataclasses import replace

from torchrules.diagnostics._analysis import Analysis, Blame, CutSearch, Effect, Sign, graph, nodes
from torchrules.diagnostics._analysis.cuts import first_cut_from
from torchrules.diagnostics._record.facts import LeafFacts, Term, Value
from torchrules.diagnostics._writing import Cause, Fault, Faults, Says, locate, places, wording

_ENOUGH_PASSES = 3
#: Values this close are equal but for rounding, and inputs this far apart have changed.
_ROUNDING, _CHANGE = 2e-6, 1e-3


def check(analysis: Analysis) -> Faults:
    for terms in analysis.run.terms.values():
        is_training = any(analysis.trained_by(term) for term in terms.values())
        for term in terms.values() if is_training else ():
            leaves = [leaf for leaf in graph.leaves_behind(*term.latest) if analysis.is_trained(leaf)]
            if not term.fed or not leaves:
                continue
            if not any(map(analysis.is_trained, term.reaches)):
                fault = _flat(term, leaves)
            elif analysis.trained_by(term):
                fault = _constant(term, leaves)
            else:
                fault = _never_applied(term, leaves, analysis)
            if fault:
                made = locate(term.first.site, "the term is made here")
                yield replace(fault, related=[made, *fault.related, places.of_backward(term.during)])


def _flat(term: Term, leaves: list[LeafFacts]) -> Fault | None:
    """The fault of a term whose gradient becomes zero on every path to a trained leaf."""
    stop = next(iter(term.stops), None)
    if stop is None or stop.value is None or any(map(nodes.is_a_step_function, term.stops)):
        return None  # `constant-loss-term` reports a term that ends at a step function.
    op, place, is_zero = wording.op_name(stop.value), stop.value.site, term.sizes is None or not term.sizes[1]
    sign = Sign.BRIEF if term.passes < _ENOUGH_PASSES else None
    derivative = next((each for each in graph.connected(term.latest) if each.derivative), None)
    if nodes.is_a_switch(stop) and (is_zero or not derivative):
        if is_zero:
            return None
        note, hint, sign = f"{op} passes no gradient on", "check its bound, mask or factor", Sign.SWITCHED_OFF
    elif derivative:
        place, note = derivative.site, "this derivative does not change with the weights"
        hint = "use a smooth activation such as tanh: the second derivative of a ReLU network is zero"
    elif is_zero:
        note = "this is exactly zero at every step"
        hint = "check that it does not compare a tensor with itself"
    else:
        note, hint = f"{op} has no slope at any of its inputs", "check its input's range, and its dim"
    says = Says("gets a gradient of zero from it", lead="a term of the loss is flat: ")
    blame = Blame(locate(place, note), hint, sign=sign)
    return Fault.of(blame, Effect.WEAKENED, says, leaves, wording.seen_in(term.passes))


def _constant(term: Term, leaves: list[LeafFacts]) -> Fault | None:
    """The fault of a term whose value stays the same while its inputs change."""
    is_steady = term.sizes and 0 <= term.sizes[1] - term.sizes[0] < _ROUNDING * term.sizes[0]
    if not is_steady or term.measured < max(term.passes, _ENOUGH_PASSES):
        return None
    values = graph.connected(term.latest[:1])
    # With a stop or a custom derivative in it, a constant can have any gradient, as `x - x.detach()` has.
    has_a_stop = any(each.call or any(map(_is_stopped, each.parents)) for each in values if not each.leaf)
    if has_a_stop or not _inputs_changed(graph.connected([term.first]), values):
        return None
    says = Says(
        "gets only rounding errors from it", lead="a term of the loss has the same value at every step: "
    )
    hint = "check the dim of each sum and mean: probabilities add up to one, and a unit vector has one length"
    place = locate(term.first.site, "its inputs change, and this does not")
    return Fault(Effect.WEAKENED, says, hint, place, leaves=leaves, evidence=[wording.seen_in(term.passes)])


def _is_stopped(value: Value) -> bool:
    """Whether the value has lost its graph on a path that does not go through integers, as a count's does."""
    if value.tracked or not (value.live and value.floating):
        return False
    behind = graph.ancestry([value], lambda each, _: each.floating and not each.tracked)
    return any(each.tracked or each.grad_off for each in behind)


def _inputs_changed(first: list[Value], latest: list[Value]) -> bool:
    """Whether a term's inputs differ between two passes, going by the nearest arrays that were measured."""
    for before, after in zip(first, latest):
        readings = [each.operand_readings[:1] if each.scalar else (each.reading,) for each in (before, after)]
        is_array = not after.scalar or not all(parent.scalar for parent in after.parents)
        old, new = (each[0].size if each and each[0] else None for each in readings)
        if is_array and old is not None and new is not None and before.site is after.site:
            return abs(new - old) > _CHANGE * max(new, old)
    return False


def _never_applied(term: Term, leaves: list[LeafFacts], analysis: Analysis) -> Fault | None:
    """The fault of a term whose gradient is always cleared before a step."""
    others = (each for terms in analysis.run.terms.values() for each in terms.values() if each is not term)
    if any(each.first.site is term.first.site and analysis.trained_by(each) for each in others):
        return None  # One formula serves two optimizers, and this term is for the other.
    trained = analysis.ledger.applied[term.during.stack]
    cuts = CutSearch(term.during, analysis.links, term.latest).all_cuts()
    cut = first_cut_from(trained, (each for each in cuts if each.value.floating))
    reason = f"it reaches only {wording.names_of(leaves)}, where its gradient is cleared before any step"
    if cut is None:
        hint = "step that optimizer after this backward pass, or compute the term from the model that is trained here"
        place = locate(term.first.site, "this trains nothing")
        return Fault(
            Effect.WEAKENED, f"a term of the loss trains nothing: {reason}", hint, place, signs=[Sign.NOT_CUT]
        )
    says = Says("gets no gradient from it", lead="a term of the loss trains nothing: ")
    cut_off = [leaf for leaf in graph.leaves_behind(cut.source) if leaf in trained]
    return Fault.of(analysis.blame(cut), Effect.WEAKENED, says, cut_off, reason)


CAUSE = Cause("dead-term", "grad-wrong", "handling", __doc__, check=check)
