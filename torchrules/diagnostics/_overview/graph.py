"""The backward graph of one traced pass, grouped by module."""

from collections.abc import Iterable

from torchrules.diagnostics._findings._analysis.ancestry import ancestry
from torchrules.diagnostics._findings._analysis.escapes import Links
from torchrules.diagnostics._findings._analysis.history import History
from torchrules.diagnostics._findings._source.locations import locate
from torchrules.diagnostics._findings._writing.names import leaf_name, module_name
from torchrules.diagnostics._model import Graph, GraphEdge, GraphNode, NodeKind
from torchrules.diagnostics._record.facts import Leaf, ModuleFacts, Pass, Run, Value

_MOST_NODES = 150

#: The nearest nodes that a value came from, by id; each with the value at which that path was cut, if it was.
_Origins = dict[str, Value | None]


def overview_graph(run: Run) -> Graph | None:
    traced = [during for during in run.passes if during.roots]
    if not traced:
        return None
    during = max(traced, key=lambda each: (each.accumulates, each.index))
    returns = History(during, Links()).returns
    escapes = [escape for each in returns.values() for escape in each]
    values = sorted(ancestry([*during.roots, *escapes]), key=lambda value: value.serial)
    deepest = max((len(value.module.lineage) for value in values if value.module), default=1)
    for depth in range(deepest, 0, -1):  # Fold the innermost modules until it fits.
        drawing = _Drawing(during, depth)
        drawing.add_values(values, returns)
        drawing.add_stranded(run.leaves)
        if len(drawing.nodes) <= _MOST_NODES:
            break
    nodes = list(drawing.nodes.values())[:_MOST_NODES]
    shown = {node.id for node in nodes}
    edges = [edge for edge in drawing.edges.values() if edge.source in shown and edge.target in shown]
    return Graph(nodes, edges)


class _Drawing:
    """Layers, rules and loose parameters are nodes. The ops between them are only edges."""

    def __init__(self, during: Pass, depth: int) -> None:
        self.nodes: dict[object, GraphNode] = {"loss": GraphNode("loss", "loss", "loss")}
        self.edges: dict[tuple[str, str], GraphEdge] = {}
        self._during = during
        self._depth = depth

    def add_values(self, values: list[Value], returns: dict[Value, list[Value]]) -> None:
        """`values` come in the order they were made. `returns` joins those that left torch and came back."""
        origins: dict[Value, _Origins] = {}
        for value in values:
            sources = _inherited(value, [*value.parents, *returns.get(value, ())], origins)
            node = self._node_for(value)
            if node is not None:
                self._connect(sources, node)
            origins[value] = sources if node is None else {node.id: None}
        for root in self._during.roots:
            self._connect(origins[root], self.nodes["loss"])

    def add_stranded(self, leaves: Iterable[Leaf]) -> None:
        for leaf in leaves:
            if leaf.optimizers and leaf.trainable and not leaf.receipts and not leaf.fed_by_hand:
                self._leaf_node(leaf).stranded = True

    def _connect(self, sources: _Origins, target: GraphNode) -> None:
        for source, cut in sources.items():
            known = self.edges.get((source, target.id))
            mends_a_cut = known is not None and known.cut is not None and cut is None
            if source != target.id and (known is None or mends_a_cut):
                place = locate(cut.site) if cut else None
                self.edges[source, target.id] = GraphEdge(source, target.id, place)

    def _node_for(self, value: Value) -> GraphNode | None:
        module, leaf = value.module, value.leaf
        if value.call is not None and value.call.rule.whose != "torch":
            parent = self._module_node(module).id if module else None
            return self._node((value.call.rule, parent), value.call.rule.name, "rule", parent)
        if leaf is not None and (leaf.owner or leaf.optimizers or leaf.name):
            return self._leaf_node(leaf)
        # A layer takes its place in the flow where it uses one of its own parameters.
        owners = (parent.leaf.owner for parent in value.parents if parent.leaf)
        return self._module_node(module) if module and not module.children and module in owners else None

    def _leaf_node(self, leaf: Leaf) -> GraphNode:
        if leaf.owner is not None and (not leaf.owner.children or len(leaf.owner.lineage) >= self._depth):
            return self._module_node(leaf.owner)
        parent = self._module_node(leaf.owner).id if leaf.owner else None
        return self._node(leaf, leaf_name(leaf), "parameter", parent)

    def _module_node(self, module: ModuleFacts) -> GraphNode:
        outermost, *inner = module.lineage[::-1][: self._depth]
        node = self._node(outermost, module_name(outermost), "module", None)
        for each in inner:
            node = self._node(each, module_name(each), "module", node.id)
        return node

    def _node(self, key: object, label: str, kind: NodeKind, parent: str | None) -> GraphNode:
        return self.nodes.setdefault(key, GraphNode(f"n{len(self.nodes)}", label, kind, parent))


def _inherited(value: Value, parents: list[Value], origins: dict[Value, _Origins]) -> _Origins:
    """The origins of its parents together. One whole path from a node outweighs any that are cut."""
    sources: _Origins = {}
    for parent in parents:
        is_cut_here = parent.tracked and (not value.tracked or value.leaf)
        for source, cut in origins.get(parent, {}).items():
            has_whole_path = source in sources and sources[source] is None
            if not has_whole_path and len(sources) < _MOST_NODES:
                sources[source] = cut or (value if is_cut_here else None)
    return sources
