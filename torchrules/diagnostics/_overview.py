"""The parts of a report besides its findings: what each term trains, the backward graph, and gradient sizes."""

import functools
import itertools
import math
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from torchrules.diagnostics._analysis import Analysis, CutSearch, parameters
from torchrules.diagnostics._analysis.cuts import first_cut_from
from torchrules.diagnostics._analysis.escapes import SourceLinks
from torchrules.diagnostics._analysis.graph import ancestry, by_age, is_cut, leaves_behind
from torchrules.diagnostics._analysis.losses import constant_terms, numbers_in
from torchrules.diagnostics._analysis.rules import custom_call
from torchrules.diagnostics._model import (
    GradientSizes,
    GraphEdge,
    GraphNode,
    Location,
    Loss,
    LossTerm,
    ModuleGraph,
    NodeKind,
    Untrained,
)
from torchrules.diagnostics._record.facts import (
    LeafFacts,
    ModuleFacts,
    Pass,
    RunFacts,
    Site,
    Term,
    Value,
    user_site,
)
from torchrules.diagnostics._writing import group_by, locate, places, wording

_MOST_COLUMNS = 8
_MOST_CUTS = 200
_MOST_NODES = 150
#: The modules around this many cuts stay open, however much else is folded.
_MOST_OPEN_CUTS = 4

#: The nearest nodes that a value came from, by id; each with the value at which that path was cut, if it was.
_Origins = dict[str, Value | None]
_MOST_LAYERS = 64
#: At how many passes a layer that never had a gradient is marked.
_MOST_GAPS = 64


class _Row(NamedTuple):
    site: Site | None
    values: list[Value]
    during: Pass
    trains: set[LeafFacts]
    #: `None` if the term is a Python number.
    term: Term | None = None


def term_tables(analysis: Analysis) -> list[Loss]:
    """For each line that calls `backward`, which modules each term of its loss trains."""
    trained = [leaf for leaf in analysis.run.leaves if leaf.trainable and analysis.is_trained(leaf)]
    # Calls of one line from several places, as in a warm-up and a main loop, count once.
    losses = {user_site(stack): terms for stack, terms in analysis.run.terms.items() if terms}
    tables = []
    for site, terms in losses.items():
        rows = [
            _Row(line, term.latest, term.during, set(analysis.trained_by(term)), term)
            for line, term in terms.items()
        ]
        rows += _numbers(rows[-1].during, analysis)
        if any(row.trains for row in rows):
            columns = _columns(trained, [row.trains for row in rows])
            tables.append(
                Loss(_place(site), list(columns), [_describe(row, columns, analysis) for row in rows])
            )
    return tables


def _numbers(during: Pass, analysis: Analysis) -> list[_Row]:
    """A row for each term that went into the loss as a Python number."""
    totals = (total for term, total in constant_terms(during) if term is total)
    escapes = {
        escape.site: escape for total in totals for escape in numbers_in(total, during, analysis.links)
    }
    return [_Row(site, [escape], during, set()) for site, escape in escapes.items()]


def _columns(leaves: list[LeafFacts], trains: list[set[LeafFacts]]) -> dict[str, set[LeafFacts]]:
    """The table's columns: whole models, split until each term trains all of a column or none of it."""
    parts: list[ModuleFacts | LeafFacts] = list(
        dict.fromkeys(leaf.owner.root if leaf.owner else leaf for leaf in leaves)
    )
    wanted = set(leaves)

    def held(part: ModuleFacts | LeafFacts) -> set[LeafFacts]:
        return (
            {part} & wanted
            if isinstance(part, LeafFacts)
            else wanted.intersection(parameters.leaves_under(part))
        )

    waiting = list(parts)
    for part in waiting:
        own = held(part)
        is_partly_trained = any(own & each and own - each for each in trains)
        if isinstance(part, LeafFacts) or not part.children or not is_partly_trained:
            continue
        inside: list[ModuleFacts | LeafFacts] = [*part.leaves, *part.children]
        members = list(filter(held, inside))
        if len(parts) + len(members) - 1 <= _MOST_COLUMNS:
            parts[parts.index(part) : parts.index(part) + 1] = members
            waiting += members
    columns: dict[str, set[LeafFacts]] = {}
    for number, part in enumerate(parts):
        name = wording.leaf_name(part) if isinstance(part, LeafFacts) else wording.module_name(part)
        columns.setdefault(name if number < _MOST_COLUMNS else "others", set()).update(held(part))
    return columns


def _describe(row: _Row, columns: dict[str, set[LeafFacts]], analysis: Analysis) -> LossTerm:
    missed = {name: leaves for name, leaves in columns.items() if leaves.isdisjoint(row.trains)}
    connected = set(leaves_behind(*row.values)) if missed else set()
    search = CutSearch(row.during, analysis.links, row.values)
    cuts = list(itertools.islice(search.all_cuts(), _MOST_CUTS)) if missed else []
    untrained = []
    for name, leaves in missed.items():
        if row.term and not leaves.isdisjoint(row.term.reaches):
            untrained.append(Untrained(name, "cleared"))
        elif row.term and not leaves.isdisjoint(connected):
            stops = (stop.value.site for stop in row.term.stops if stop.value)
            untrained.append(Untrained(name, "zero", _place(next(stops, None))))
        elif cut := first_cut_from(leaves, cuts):
            untrained.append(Untrained(name, "cut", places.outermost(analysis.blame(cut).location)))
        else:
            untrained.append(Untrained(name, "unused"))
    return LossTerm(_place(row.site), [name for name in columns if name not in missed], untrained)


def _place(site: Site | None) -> Location | None:
    return places.outermost(locate(site))


def overview_graph(run: RunFacts) -> ModuleGraph | None:
    """The backward graph of the latest traced pass, grouped by module."""
    traced = [during for during in run.passes if during.roots]
    if not traced:
        return None
    during = max(traced, key=lambda each: (each.accumulates, each.index))
    reentries = CutSearch(during, SourceLinks()).reentries
    escapes = [escape for each in reentries.values() for escape in each]
    values = sorted(ancestry([*during.roots, *escapes]), key=by_age)
    deepest = max((len(module.lineage) for module in {value.module for value in values} if module), default=1)
    cuts = [value for value in values if value.module and any(is_cut(value, each) for each in value.parents)]
    opened = {module for cut in cuts[-_MOST_OPEN_CUTS:] if cut.module for module in cut.module.lineage}
    # Fold the innermost modules until it fits, but not a whole model into one box.
    for depth in range(max(deepest, 2), 1, -1):
        drawing = _Drawing(during, depth, opened)
        drawing.add_values(values, reentries)
        drawing.add_stranded(run.leaves)
        graph = ModuleGraph(list(drawing.nodes.values()), list(drawing.edges.values()))
        if len(graph.nodes) <= _MOST_NODES:
            return graph
    graph = _with_neighbours_merged(graph)
    shown = {node.id for node in graph.nodes[:_MOST_NODES]}
    return ModuleGraph(
        graph.nodes[:_MOST_NODES], [edge for edge in graph.edges if {edge.source, edge.target} <= shown]
    )


class _Drawing:
    """Builds the graph at one depth. Layers, rules and loose parameters are nodes; other ops are only edges."""

    def __init__(self, during: Pass, depth: int, opened: set[ModuleFacts]) -> None:
        self.nodes: dict[object, GraphNode] = {"loss": GraphNode("loss", "loss", "loss")}
        self.edges: dict[tuple[str, str], GraphEdge] = {}
        self._during = during
        self._depth = depth
        self._opened = opened
        self._paths: dict[ModuleFacts, list[ModuleFacts]] = {}

    def add_values(self, values: list[Value], reentries: dict[Value, list[Value]]) -> None:
        """Add the `values`, oldest first. `reentries` joins those that left torch to where they came back."""
        origins: dict[Value, _Origins] = {}
        for value in values:
            sources = _inherited(value, [*value.parents, *reentries.get(value, ())], origins)
            node = self._node_for(value)
            if node is not None:
                self._connect(sources, node)
            origins[value] = sources if node is None else {node.id: None}
        for root in self._during.roots:
            self._connect(origins[root], self.nodes["loss"])

    def add_stranded(self, leaves: Iterable[LeafFacts]) -> None:
        for leaf in leaves:
            if leaf.optimizers and leaf.trainable and not leaf.gradients and not leaf.events["grad assigned"]:
                self._leaf_node(leaf).stranded = True

    def _connect(self, sources: _Origins, target: GraphNode) -> None:
        for source, cut in sources.items():
            known = self.edges.get((source, target.id))
            mends_a_cut = known is not None and known.cut is not None and cut is None
            if source != target.id and (known is None or mends_a_cut):
                place = places.outermost(locate(cut.site)) if cut else None
                self.edges[source, target.id] = GraphEdge(source, target.id, place)

    def _node_for(self, value: Value) -> GraphNode | None:
        module, leaf = value.module, value.leaf
        if call := custom_call(value):
            parent = self._module_node(module).id if module else None
            return self._node((call.rule, parent), call.rule.name, "rule", parent)
        if leaf is not None and (leaf.owner or leaf.optimizers or leaf.name):
            return self._leaf_node(leaf)
        # A layer takes its place in the flow where it uses one of its own parameters.
        owners = (parent.leaf.owner for parent in value.parents if parent.leaf)
        return self._module_node(module) if module and _is_layer(module) and module in owners else None

    def _leaf_node(self, leaf: LeafFacts) -> GraphNode:
        if leaf.owner is not None and self._is_closed(self._path_to(leaf.owner)[-1]):
            return self._module_node(leaf.owner)
        parent = self._module_node(leaf.owner).id if leaf.owner else None
        return self._node(leaf, wording.leaf_name(leaf), "parameter", parent)

    def _module_node(self, module: ModuleFacts) -> GraphNode:
        root, *inner = path = self._path_to(module)
        if path[-1] in self.nodes:
            return self.nodes[path[-1]]
        node = self._node(root, wording.module_name(root), "module", None)
        for each in inner:
            node = self._node(each, wording.module_name(each), "module", node.id)
        return node

    def _path_to(self, module: ModuleFacts) -> list[ModuleFacts]:
        """The modules around this one, from the outermost to the first that is drawn closed."""
        if module not in self._paths:
            path = module.lineage[::-1]
            end = next((at for at, each in enumerate(path) if self._is_closed(each)), len(path))
            self._paths[module] = path[: end + 1]
        return self._paths[module]

    def _is_closed(self, module: ModuleFacts) -> bool:
        return _is_layer(module) or (len(module.lineage) >= self._depth and module not in self._opened)

    def _node(self, key: object, label: str, kind: NodeKind, parent: str | None) -> GraphNode:
        return self.nodes.get(key) or self.nodes.setdefault(
            key, GraphNode(f"n{len(self.nodes)}", label, kind, parent)
        )


def _is_layer(module: ModuleFacts) -> bool:
    """Whether the module has no children, or only ones that hold its parameters, as `nn.MultiheadAttention`."""
    calls_none = (
        module.whose == "torch" and bool(module.calls) and not any(each.calls for each in module.children)
    )
    return not module.children or (calls_none and bool(module.leaves))


def _inherited(value: Value, parents: list[Value], origins: dict[Value, _Origins]) -> _Origins:
    """The origins of all the value's parents. One uncut path from a node outweighs any that are cut."""
    sources: _Origins = {}
    for parent in parents:
        is_cut_here = is_cut(value, parent)
        for source, cut in origins.get(parent, {}).items():
            has_whole_path = source in sources and sources[source] is None
            if not has_whole_path and len(sources) < _MOST_NODES:
                sources[source] = cut or (value if is_cut_here else None)
    return sources


def _with_neighbours_merged(graph: ModuleGraph) -> ModuleGraph:
    """The graph with neighbouring layers as one node, apart from rules, containers and the ends of cuts."""
    apart = {node.parent for node in graph.nodes} | {
        node.id for node in graph.nodes if node.kind in ("rule", "loss")
    }
    apart |= {end for edge in graph.edges if edge.cut for end in (edge.source, edge.target)}

    def likeness(node: GraphNode) -> object:
        return node.id if node.id in apart else (node.parent, node.kind, node.stranded)

    nodes = []
    merged_into: dict[str, str] = {}
    for _, members in itertools.groupby(graph.nodes, likeness):
        first, *rest = members
        nodes.append(replace(first, label=f"{first.label} and {len(rest)} more") if rest else first)
        merged_into |= {node.id: first.id for node in (first, *rest)}
    edges = {(merged_into[edge.source], merged_into[edge.target]): edge.cut for edge in graph.edges}
    return ModuleGraph(
        nodes, [GraphEdge(source, target, cut) for (source, target), cut in edges.items() if source != target]
    )


def gradient_sizes(run: RunFacts) -> list[GradientSizes]:
    """The size of each layer's gradient over time."""
    leaves = [leaf for leaf in run.leaves if _is_trained(leaf)]
    layers = {name: _largest_by_pass(members) for name, members in _layers(leaves).items()}
    sampled = sorted({index for sizes in layers.values() for index in sizes})
    if not sampled:
        return []
    gaps = dict.fromkeys(sampled[:_MOST_GAPS], math.inf)
    return [_series(name, sizes or gaps) for name, sizes in layers.items()]


def _is_trained(leaf: LeafFacts) -> bool:
    """Whether the leaf is trained, unlike an input that requires grad, which is a new tensor in each pass."""
    return leaf.trainable and (leaf.is_weight or len(leaf.sizes) > 1)


def _layers(leaves: list[LeafFacts]) -> dict[str, list[LeafFacts]]:
    """The leaves by layer, where the layers are the innermost modules of which there are few enough."""
    deepest = max((len(leaf.lineage) for leaf in leaves if leaf.owner), default=1)
    for depth in range(deepest, 0, -1):
        layers = group_by(leaves, functools.partial(_layer_name, depth))
        if len(layers) <= _MOST_LAYERS:
            break
    return dict(list(layers.items())[:_MOST_LAYERS])


def _layer_name(depth: int, leaf: LeafFacts) -> str:
    return wording.module_name(leaf.lineage[-depth:][0]) if leaf.owner else wording.leaf_name(leaf)


def _largest_by_pass(leaves: list[LeafFacts]) -> dict[int, float]:
    largest: dict[int, float] = {}
    for leaf in leaves:
        for index, size in leaf.sizes:
            largest[index] = max(largest.get(index, 0.0), math.inf if math.isnan(size) else size)
    return largest


def _series(layer: str, sizes: dict[int, float]) -> GradientSizes:
    passes = sorted(sizes)
    return GradientSizes(layer, passes, [sizes[at] if math.isfinite(sizes[at]) else None for at in passes])
