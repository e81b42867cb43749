"""A result is computed with a graph on every step, and no backward pass uses it.

A penalty is never added, a loss is overwritten, `backward` is called on one term in place of the total, or an op's
result is dropped as if it worked in place.

It is a note if the result is read as a number, as a metric is, or is handed to code that may have no use for it.
Compute a metric under `torch.no_grad()`, which also saves its graph. What only a backward pass could want is reported
even if it is read: a gradient with `create_graph=True`, a straight-through estimator, or a sum with the loss in it.
"""

from torchrules.diagnostics._analysis import Analysis, Effect, Sign, graph, losses, syntax
from torchrules.diagnostics._record.facts import GraphEnd, Value
from torchrules.diagnostics._record.loss_terms import split_loss
from torchrules.diagnostics._record.op_kinds import SUMS
from torchrules.diagnostics._record.stacks import Site
from torchrules.diagnostics._writing import Cause, Fault, Faults, locate, wording

_ADD = (
    "add it to the loss that backward is called on; if it is only a metric, compute it under torch.no_grad()"
)


def check(analysis: Analysis) -> Faults:
    if not analysis.training or analysis.fatal or not analysis.run.graph_ends:
        return
    used = {value.site for during in analysis.passes for value in during.reached}
    escapes = (
        escape
        for during in analysis.passes
        for entry, left in analysis.search(during).reentries.items()
        for escape in left
        if (entry.foreign == "number" or entry.scalar) and analysis.links.connects(escape, entry, surely=True)
    )
    # These lines' results go into a loss, if only as numbers.
    cut_off = {value.site for value in graph.ancestry([*analysis.loss_values(), *escapes])} - used
    all_terms = filter(None, analysis.run.terms.values())
    steps = min((max(term.passes for term in terms.values()) for terms in all_terms), default=0)
    for site, graph_end in analysis.run.graph_ends.items():
        values = [value for value in graph_end.latest if not (value.feeds or value.backprop or value.call)]
        if values and graph_end.epochs >= max(2, steps / 2) and not site.inside and site not in cut_off:
            last = values[-1]
            fault = (
                _fault(last, graph_end, used, analysis) if last.tracked else _of_a_gradient(last, graph_end)
            )
            if fault:
                fault.evidence = [wording.seen_in(graph_end.epochs)]
                yield fault


def _of_a_gradient(value: Value, graph_end: GraphEnd) -> Fault | None:
    """The fault of an op on a `.grad` whose result is dropped, as if it worked in place."""
    return _dropped(value) if value.op != "grad" and not graph_end.is_read and _is_dropped(value) else None


def _is_dropped(value: Value) -> bool:
    return not value.in_place and syntax.is_a_statement(value.site)


def _dropped(value: Value) -> Fault:
    hint, place = "assign the result: this does not work in place", locate(value.site, "this changes nothing")
    return Fault(Effect.WASTED, f"the result of {wording.op_name(value)} is dropped", hint, place)


def _fault(value: Value, graph_end: GraphEnd, used: set[Site | None], analysis: Analysis) -> Fault | None:
    unused = graph.ancestry(
        [value],
        lambda each, parent: graph.is_connected(each, parent) and not (parent.backprop or parent.leaf),
    )
    leaves = [leaf for leaf in graph.leaves_behind(value) if analysis.is_trained(leaf)]
    # A layer that gets no gradient, or a rule whose derivative does not run, has a finding of its own.
    has_an_idle_rule = any(each.call and each.call.rule.never_fired for each in unused)
    if not leaves or analysis.any_missing(leaves) or has_an_idle_rule:
        return None
    if not value.scalar:
        return None if graph_end.is_read or value.site in used else _of_an_array(value, unused, graph_end)
    if losses.repeated_forward_passes(value):
        return None  # `graph-kept` reports that.
    parts = [part.value for part in split_loss([value]) if part.value.tracked]
    left_out = [part for part in parts if not (part.backprop or part.leaf or part.site in used)]
    place = locate(value.site, "no backward pass reaches this")
    if not left_out:
        loss_lines = (each.site for during in analysis.passes for each in losses.summands(during))
        if graph_end.is_read or not all(graph_end.latest.values()) or value.site not in loss_lines:
            return None
        message = "this line makes several losses in each step, and only one of them reaches backward"
        return Fault(Effect.WASTED, message, "add each to the total, as in `loss = loss + ...`", place)
    related = [locate(part.site, "this term trains nothing") for part in left_out[:2]]
    if passes := [part.backprop for part in parts if part.backprop and _is_a_term(part, analysis)]:
        return Fault(
            Effect.WASTED,
            "backward is called on a part of this sum, so its other terms train nothing",
            "call backward on the total",
            locate(passes[0].stack, "this is not the total"),
            [locate(value.site, "the total is made here"), *related],
        )
    if derivative := next((each for each in unused[1:] if _is_made_to_be_differentiated(each)), None):
        message = "a penalty is built from a gradient with create_graph=True, and is in no loss"
        return Fault(
            Effect.WASTED, message, _ADD, place, [locate(derivative.site, "the graph is built here")]
        )
    signs = [graph_end.is_read and Sign.LOGGED, not syntax.is_never_loaded(value.site) and Sign.BY_PRODUCT]
    message = "a number is computed with a graph on every step, and is in no loss"
    return Fault(Effect.WASTED, message, _ADD, place, related, signs=signs)


def _of_an_array(value: Value, unused: list[Value], graph_end: GraphEnd) -> Fault | None:
    """The fault of an unused result that is not a scalar."""
    is_estimator = value.op in SUMS and any(parent.op in graph.STOPS for parent in value.parents)
    if is_estimator and all(graph_end.latest.values()):
        message = "a straight-through estimator's result is never used, so the unquantised values go on"
        place = locate(value.site, "nothing uses this")
        return Fault(Effect.WASTED, message, "use the result in place of its input", place)
    if not _is_dropped(value):
        return None
    fault = _dropped(value)
    fault.signs = [any(map(graph.parameters_used_by, unused)) and _is_a_layer_call(value) and Sign.BY_PRODUCT]
    return fault


def _is_a_layer_call(value: Value) -> bool:
    return value.module is not None and value.module.call_site is value.site


def _is_a_term(value: Value, analysis: Analysis) -> bool:
    return any(value.site in terms for terms in analysis.run.terms.values())


def _is_made_to_be_differentiated(value: Value) -> bool:
    """Whether the user took this gradient with `create_graph=True`. `torch.func` always keeps a graph."""
    is_asked_for = not graph.is_under_torch_func(value.stack)
    return value.derivative is not None and value.derivative.create_graph and is_asked_for


CAUSE = Cause("result-unused", "grad-wrong", "waste", __doc__, check=check)
