"""Where in a backward graph a gradient turned to zero or stopped being finite. Nodes go by number."""

from torchrules._torch.autograd_graph import node_number, saved_tensors
from torchrules.diagnostics._record.facts import Health, Measurement
from torchrules.diagnostics._record.measuring import Meter
from torchrules.diagnostics._record.op_kinds import node_kind
from torchrules.diagnostics._record.passes.graph import BackwardGraph

#: The nodes of ops that are finite at points where their derivative is not.
_SINGULAR = frozenset(
    {"Sqrt", "Pow", "Acos", "Asin", "Acosh", "Atan2", "Std", "Hypot", "LinalgSvd", "LinalgEigh"}
)
#: The nodes of ops that can turn finite numbers into others.
_UNBOUNDED = frozenset(
    {"Log", "Log2", "Log10", "Log1P", "Div", "Reciprocal", "Rsqrt", "Exp", "Sqrt", "Pow", "Acos", "Asin"}
)


def first_nonfinite(graph: BackwardGraph) -> int | None:
    """The first watched node that was given finite gradients and returned others."""
    for number, (given, results) in graph.flows.items():
        wanted = [result for result, target in zip(results, graph.edges[number]) if target is not None]
        if not any(reading.health for reading in given) and any(reading.health for reading in wanted):
            return number
    return None


def zero_origins(graph: BackwardGraph) -> dict[int, tuple[int, bool]]:
    """For each node that got only zeros, the node to blame and whether it happened just before that one ran."""
    origins: dict[int, tuple[int, bool]] = {}
    for number, (given, results) in graph.flows.items():
        origin = origins.setdefault(number, (number, True)) if _all_zero(given) else (number, False)
        for result, target in zip(results, graph.edges[number]):
            if target is not None and result.size == 0:
                origins.setdefault(target, origin)
    unwatched = [number for number in origins if number not in graph.flows]
    for number in unwatched:
        for target in graph.edges[number]:
            if target is not None and target not in origins and target not in graph.flows:
                origins[target] = origins[number]
                unwatched.append(target)
    return origins


def guess_forward_nonfinite(graph: BackwardGraph) -> int | None:
    """Guess which op made the loss non-finite, from the earliest such tensor that a node saved."""
    meter = Meter()
    saved = [saved_tensors(node) for node in graph.nodes]
    readings = [dict(zip(tensors, meter.sizes(tensors.values()))) for tensors in saved]
    meter.read()
    nonfinite = [
        n for n, each in enumerate(readings) if any(r.health is not Health.FINITE for r in each.values())
    ]
    witness = min(nonfinite, key=lambda number: node_number(graph.nodes[number]), default=0)
    if nonfinite and all(name.startswith("result") for name, r in readings[witness].items() if r.health):
        return witness
    for number in graph.beneath(witness):
        if (number != witness or not nonfinite) and not graph.is_tame(number):
            return number
    return witness


def guess_backward_nonfinite(graph: BackwardGraph, healthy: set[int]) -> int | None:
    """Guess which node made a gradient non-finite: the first risky one with no `healthy` leaf beneath it."""
    clean = set(healthy)
    order = sorted(range(len(graph.nodes)), key=lambda number: node_number(graph.nodes[number]))
    for number in order:
        if not clean.isdisjoint(graph.edges[number]):
            clean.add(number)
    suspects = [number for number in reversed(order) if number not in clean and not graph.is_tame(number)]
    singular = [n for n in suspects if node_kind(type(graph.nodes[n]).__name__) in _SINGULAR]
    return next(iter(singular or suspects), None)


def guess_from_structure(graph: BackwardGraph, *, loss_is_finite: bool) -> int | None:
    """Guess the origin of a NaN without any values: the risky node nearest to the loss, or else the loss's own."""
    if loss_is_finite:
        return guess_backward_nonfinite(graph, set()) or 0
    risky = (
        n
        for n, node in enumerate(graph.nodes)
        if node_kind(type(node).__name__) in _UNBOUNDED and not graph.is_tame(n)
    )
    return next(risky, None) or next((n for n in range(len(graph.nodes)) if not graph.is_tame(n)), 0)


def _all_zero(readings: list[Measurement]) -> bool:
    sizes = [reading.size for reading in readings if reading.size is not None]
    return bool(sizes) and not any(sizes)
