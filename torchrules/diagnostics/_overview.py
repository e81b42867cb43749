"""The run at a glance: the backward graph grouped by module, and each layer's gradient over time."""

import math

from torchrules.diagnostics._findings._shared.history import History, Links, ancestry
from torchrules.diagnostics._findings._shared.source import locate
from torchrules.diagnostics._findings._shared.wording import leaf_name, module_name
from torchrules.diagnostics._model import GradientSizes, Graph, GraphEdge, GraphNode
from torchrules.diagnostics._record.facts import Leaf, ModuleFacts, Pass, Run, Value

MOST_NODES = 150
MOST_LAYERS = 64


def overview_graph(run: Run) -> Graph | None:
    traced = [during for during in run.passes if during.roots]
    if not traced:
        return None
    during = max(traced, key=lambda each: (each.accumulates, each.index))
    returns = History(during, Links()).returns
    escapes = [escape for each in returns.values() for escape in each]
    values = sorted(ancestry([*during.roots, *escapes]), key=lambda value: value.serial)
    deepest = max((len(value.module.lineage) for value in values if value.module), default=1)
    for depth in range(deepest, 0, -1):
        drawing = _Drawing(during, depth)
        drawing.add_all(values, returns, run)
        if len(drawing.nodes) <= MOST_NODES:
            break
    nodes = list(drawing.nodes.values())[:MOST_NODES]
    shown = {node.id for node in nodes}
    return Graph(
        nodes, [edge for edge in drawing.edges.values() if edge.source in shown and edge.target in shown]
    )


class _Drawing:
    """Layers, rules and loose parameters are nodes. The ops between them are only edges."""

    def __init__(self, during: Pass, depth: int) -> None:
        self.nodes: dict[object, GraphNode] = {"loss": GraphNode("loss", "loss", "loss")}
        self.edges: dict[tuple[str, str], GraphEdge] = {}
        self._during = during
        self._depth = depth

    def add_all(self, values: list[Value], returns: dict[Value, list[Value]], run: Run) -> None:
        #: For each value, the nearest nodes that it came from, each with the value where it was cut, if it was.
        origins: dict[Value, dict[str, Value | None]] = {}
        for value in values:
            sources: dict[str, Value | None] = {}
            for parent in (*value.parents, *returns.get(value, ())):
                here = value if parent.tracked and (not value.tracked or value.leaf) else None
                for source, cut in origins.get(parent, {}).items():
                    if sources.get(source, value) is not None and len(sources) < MOST_NODES:
                        sources[source] = cut or here
            node = self._node_for(value)
            if node is not None:
                self._connect(sources, node)
            origins[value] = sources if node is None else {node.id: None}
        for root in self._during.roots:
            self._connect(origins[root], self.nodes["loss"])
        for leaf in run.leaves:
            if leaf.optimizers and leaf.trainable and not leaf.receipts and not leaf.fed_by_hand:
                self._leaf_node(leaf).stranded = True

    def _connect(self, sources: dict[str, Value | None], target: GraphNode) -> None:
        for source, cut in sources.items():
            known = self.edges.get((source, target.id))
            if source != target.id and (known is None or (known.cut and cut is None)):
                self.edges[source, target.id] = GraphEdge(
                    source, target.id, locate(cut.site) if cut else None
                )

    def _node_for(self, value: Value) -> GraphNode | None:
        if value.call is not None and value.call.rule.whose != "torch":
            parent = self._module_node(value.module).id if value.module else None
            node = GraphNode(f"n{len(self.nodes)}", value.call.rule.name, "rule", parent)
            return self.nodes.setdefault((value.call.rule, parent), node)
        if value.leaf is not None and (value.leaf.owner or value.leaf.optimizers or value.leaf.name):
            return self._leaf_node(value.leaf)
        owners = (parent.leaf.owner for parent in value.parents if parent.leaf)
        return (
            self._module_node(value.module)
            if value.module and value.module in owners and not value.module.children
            else None
        )

    def _leaf_node(self, leaf: Leaf) -> GraphNode:
        if leaf.owner is not None and (not leaf.owner.children or len(leaf.owner.lineage) >= self._depth):
            return self._module_node(leaf.owner)
        parent = self._module_node(leaf.owner).id if leaf.owner else None
        return self.nodes.setdefault(
            leaf, GraphNode(f"n{len(self.nodes)}", leaf_name(leaf), "parameter", parent)
        )

    def _module_node(self, module: ModuleFacts) -> GraphNode:
        node = None
        for each in module.lineage[::-1][: self._depth]:
            fresh = GraphNode(f"n{len(self.nodes)}", module_name(each), "module", node.id if node else None)
            node = self.nodes.setdefault(each, fresh)
        return node or self.nodes["loss"]


def gradient_sizes(run: Run) -> list[GradientSizes]:
    leaves = [
        leaf
        for leaf in run.leaves
        if leaf.trainable and (leaf.optimizers or leaf.measured > 1 or leaf.is_parameter)
    ]
    deepest = max((len(leaf.owner.lineage) for leaf in leaves if leaf.owner), default=1)
    for depth in range(deepest, 0, -1):
        names = [
            module_name(leaf.owner.lineage[-depth:][0]) if leaf.owner else leaf_name(leaf) for leaf in leaves
        ]
        if len(set(names)) <= MOST_LAYERS:
            break
    layers: dict[str, dict[int, float]] = {name: {} for name in list(dict.fromkeys(names))[:MOST_LAYERS]}
    for leaf, name in zip(leaves, names):
        for index, size in leaf.sizes if name in layers else ():
            layers[name][index] = max(layers[name].get(index, 0.0), size if math.isfinite(size) else math.inf)
    everywhere = sorted({index for sizes in layers.values() for index in sizes})[:64]
    found = []
    for layer, sizes in layers.items():
        passes = sorted(sizes) or everywhere
        values = [sizes.get(index, math.inf) for index in passes]
        found.append(GradientSizes(layer, passes, [size if math.isfinite(size) else None for size in values]))
    return found if everywhere else []
