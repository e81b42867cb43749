"""Shrinks a graph with too many layers side by side, and keeps its cuts in sight."""

import itertools
from dataclasses import replace

from torchrules.diagnostics._model import Graph, GraphEdge, GraphNode


def with_runs_merged(graph: Graph) -> Graph:
    """Neighbouring layers become one node, unless one of them is a rule, holds others, or meets a cut."""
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
    return Graph(
        nodes, [GraphEdge(source, target, cut) for (source, target), cut in edges.items() if source != target]
    )
