"""The backward graph, grouped by module and folded until it can be drawn."""

import itertools
from collections.abc import Iterable
from dataclasses import replace

from torchrules.diagnostics._analysis import CutSearch
from torchrules.diagnostics._analysis.escapes import SourceLinks
from torchrules.diagnostics._analysis.graph import ancestry, by_age, is_cut
from torchrules.diagnostics._analysis.rules import custom_call
from torchrules.diagnostics._model import GraphEdge, GraphNode, ModuleGraph, NodeKind
from torchrules.diagnostics._record.facts import LeafFacts, ModuleFacts, Pass, RunFacts, Value
from torchrules.diagnostics._writing import locate, places, wording

_MOST_NODES = 150
#: The modules around this many cuts stay open, however much else is folded.
_MOST_OPEN_CUTS = 4

#: The nearest nodes that a value came from, by id; each with the value at which that path was cut, if it was.
_Origins = dict[str, Value | None]


def module_graph(run: RunFacts) -> ModuleGraph | None:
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
