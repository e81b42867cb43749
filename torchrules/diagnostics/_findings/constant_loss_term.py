"""A term is added to the loss after it has lost its graph.

A term that went through `.item()`, `.detach()`, `.data`, NumPy or `torch.tensor(...)` changes the number that is
printed and nothing else. The other terms still train the model, so there is no error. The same goes for
a term that is computed only from `argmax`, comparisons or `round`, such as a count or a hard Dice score.

Add the tensor itself. If the term is only for the log, add it there.
A stopped value is not reported if it also shapes the gradient elsewhere in the loss, or is in it unstopped.
"""

from collections.abc import Iterator
from dataclasses import replace

from torchrules.diagnostics._analysis import (
    Analysis,
    Blame,
    Cut,
    CutSearch,
    Effect,
    Sign,
    graph,
    losses,
    nodes,
)
from torchrules.diagnostics._record.facts import LeafFacts, Pass, Value
from torchrules.diagnostics._writing import Cause, Fault, Faults, Says, locate

#: A constant term: where it lost its gradient, what it would train, and the op that takes it into the loss.
_ConstantTerm = tuple[Blame, list[LeafFacts], Value]


def check(analysis: Analysis) -> Faults:
    for during in analysis.training:
        for blame, leaves, entry in (*_without_graph(during, analysis), *_without_slope(during, analysis)):
            trained = list(filter(analysis.is_trained, leaves))
            if not during.received.isdisjoint(trained):  # Otherwise this loss is for other parameters.
                says = Says("gets no gradient from it", lead="a term of the loss is a constant: ")
                blame.related.insert(0, locate(entry.site, "it goes into the loss here"))
                yield Fault.of(blame, Effect.WEAKENED, says, trained)


def _without_graph(during: Pass, analysis: Analysis) -> Iterator[_ConstantTerm]:
    """The terms of this pass's loss that have lost their graph."""
    # A learned weight still learns, which hides that the number under it trains nothing.
    weighted = losses.weighted_numbers(during)
    for term, total in (*losses.constant_terms(during), *zip(weighted, weighted)):
        start = losses.numbers_in(total, during, analysis.links) if term is total else [term]
        cuts = CutSearch(during, analysis.links, start).likeliest_cuts(during.received)
        if not cuts or not _is_a_lost_term(cuts[0], term, total, analysis):
            continue
        cut, leaves = cuts[0], graph.leaves_behind(*(each.source for each in cuts))
        is_a_score = total in weighted and not set(leaves).isdisjoint(graph.leaves_behind(total))
        has_a_use = is_a_score or losses.has_another_effect(cut)
        if has_a_use or losses.is_also_trained_on(cut.source, analysis.passes):
            continue
        if not losses.is_an_estimate(during, has_derivative=cut.value.floating):
            sign = Sign.TWIN if cut.is_deliberate and losses.has_a_twin(term, during) else None
            yield replace(analysis.blame(cut), sign=sign), leaves, total


def _without_slope(during: Pass, analysis: Analysis) -> Iterator[_ConstantTerm]:
    """The terms of this pass's loss whose gradient ends at a step function, such as `round`."""
    for term in analysis.run.terms.get(during.stack, {}).values():
        flat = next((stop.value for stop in term.stops if nodes.is_a_step_function(stop)), None)
        is_dead = term.during is during and not any(map(analysis.is_trained, term.reaches))
        if flat and is_dead and not losses.is_an_estimate(during, has_derivative=False):
            hint = f"compute this term from the values before {flat.op}, or use a straight-through estimator"
            blame = Blame(locate(flat.site, f"the derivative of {flat.op} is zero everywhere"), hint)
            yield blame, graph.leaves_behind(flat), term.latest[0]


def _is_a_lost_term(cut: Cut, term: Value, total: Value, analysis: Analysis) -> bool:
    """Whether the cut turned a real term of the loss into a constant, unlike a statistic or a baseline."""
    # `missing-create-graph` reports a gradient, and a number from an earlier step is a running statistic.
    if cut.value.derivative or cut.value.epoch != total.epoch:
        return False
    if not all(cut.links.connects(left, entry, surely=True) for left, entry in cut.hops):
        return False
    if any(value.reading and value.reading.size == 0 for value in cut.path):
        return False  # It adds nothing, like the log of an indicator that is true.
    if term.scalar or not set(cut.path).isdisjoint(cut.during.escapes):
        return True
    # Added element by element, a value that some loss trains as it is serves as a baseline or an offset.
    return not cut.is_straight_through and not any(cut.source in each.reached for each in analysis.passes)


CAUSE = Cause("constant-loss-term", "grad-wrong", "value", __doc__, check=check)
