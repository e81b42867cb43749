"""Follows each term of a loss through the backward graph, along the edges that carried a gradient."""

from dataclasses import dataclass

from torchrules._torch.autograd_graph import function_of
from torchrules.diagnostics._collections import group_by, reached_from
from torchrules.diagnostics._record.facts import LeafFacts, Measurement, Origin, Pass, RunFacts, Term, Value
from torchrules.diagnostics._record.inventory.leaves import Leaves
from torchrules.diagnostics._record.loss_terms import LossPart
from torchrules.diagnostics._record.passes.graph import BackwardGraph
from torchrules.diagnostics._record.tracing.provenance import Provenance

#: In a larger graph, a hook on every node costs too much.
MOST_NODES = 5_000
_MOST_LOSSES = 32
_MOST_TERMS = 32
_MOST_STOPS = 8
_TOO_LARGE = (
    f"whether each term of a loss gets a gradient through a graph of more than {MOST_NODES:,} nodes; "
    "a shorter sequence or smaller model would show it"
)
_TOO_MANY_LOSSES = f"the terms of the losses after the first {_MOST_LOSSES} places that call backward"
_TOO_MANY_TERMS = f"the terms of a loss after those of its first {_MOST_TERMS} lines"


@dataclass(eq=False)
class TermFlows:
    _run: RunFacts
    _leaves: Leaves
    _values: Provenance

    def record(
        self,
        during: Pass,
        parts: list[LossPart],
        graph: BackwardGraph,
        reachable: list[int],
        nested: list[LeafFacts],
    ) -> bool:
        """Add a traced pass to the facts of each term, and return whether a term's gradient died.

        `nested` are the leaves of the passes that ran inside it.
        """
        if during.stack not in self._run.terms and len(self._run.terms) >= _MOST_LOSSES:
            self._run.could_not_see(_TOO_MANY_LOSSES)
            return False
        terms = self._run.terms.setdefault(during.stack, {})
        flows = _Flows(graph, set(reachable), self._values) if _has_several(parts) else None
        if flows is not None and not graph.watched_all:
            self._run.could_not_see(_TOO_LARGE)
        has_died = False
        for site, own in group_by(parts, lambda part: part.value.site).items():
            if site not in terms and len(terms) >= _MOST_TERMS:
                self._run.could_not_see(_TOO_MANY_TERMS)
                continue
            values = [part.value for part in own]
            term = terms.setdefault(site, Term(values[0], values, during))
            term.latest, term.during, term.passes = values, during, term.passes + 1
            _note_size(term, own[0].weighted.reading)
            if flows is not None:
                nodes = flows.beneath(values)
                reached = list(map(self._leaves.of, graph.leaves_among(nodes)))
                reached += nested if any(function_of(graph.nodes[number]) for number in nodes) else ()
                term.stops = flows.stops_among(nodes)
            else:
                nodes = reachable if any(value.tracked for value in values) else []
                reached = [leaf for leaf in during.received if nodes and not leaf.gradients["zero"].streak]
            term.fed += bool(nodes)
            term.reaches.update(leaf for leaf in reached if leaf.is_weight or leaf.gradients.times > 1)
            has_died = has_died or bool(term.stops and not term.reaches)
        return has_died


def needs_every_flow(parts: list[LossPart], graph: BackwardGraph) -> bool:
    """Whether to measure every edge of the graph, so that the terms of its loss can be told apart."""
    return _has_several(parts) and len(graph.nodes) <= MOST_NODES


def _has_several(parts: list[LossPart]) -> bool:
    return sum(part.value.tracked for part in parts) > 1


def _note_size(term: Term, reading: Measurement | None) -> None:
    if reading is not None and reading.size is not None:
        least, greatest = term.sizes or (reading.size, reading.size)
        term.sizes = min(least, reading.size), max(greatest, reading.size)
        term.measured += 1


class _Flows:
    """The edges of a graph that carried a gradient. One that was not measured is taken to have."""

    def __init__(self, graph: BackwardGraph, reachable: set[int], values: Provenance) -> None:
        self._graph = graph
        self._edges: list[list[int]] = []
        for number, targets in enumerate(graph.edges):
            sent = graph.flows[number][1] if number in graph.flows else [Measurement()] * len(targets)
            pairs = zip(targets, sent)
            self._edges.append(
                [to for to, size in pairs if to is not None and to in reachable and size.size != 0]
            )
        self._makers = graph.makers(values)
        self._fed = reached_from(range(graph.root_count), self._edges.__getitem__)

    def beneath(self, values: list[Value]) -> list[int]:
        """The nodes that a gradient reached through these values."""
        own = set(values)
        starts = (number for number in self._fed if self._makers[number] in own)
        return reached_from(starts, self._edges.__getitem__)

    def stops_among(self, numbers: list[int]) -> list[Origin]:
        """The first few of these nodes that passed no gradient on."""
        stops = [number for number in numbers if not self._edges[number] and number not in self._graph.leaves]
        return [Origin(type(self._graph.nodes[at]).__name__, self._makers[at]) for at in stops[:_MOST_STOPS]]
