"""One backward graph, and where in it a gradient turned to zero or stopped being finite."""

import functools
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from torchrules._torch.autograd_graph import is_polynomial, leaf_of, node_number, saved_tensors
from torchrules._torch.dynamo_taps import never_compile
from torchrules.diagnostics._record.facts import Health, Reading
from torchrules.diagnostics._record.measuring import Meter
from torchrules.diagnostics._record.op_kinds import TAME_NODES, node_kind

#: Nodes that Python has touched are freed by recursion, which overflows the stack in a deep enough graph.
MOST_NODES = 25_000


class TooDeep(Exception):
    pass


class Graph:
    """Nodes are numbered from the roots, and `edges[n]` lists where node n sends each of its results."""

    def __init__(self, roots: list[Any]) -> None:
        numbers = {root: number for number, root in enumerate(dict.fromkeys(roots))}
        self.root_count = len(numbers)
        self.nodes = list(numbers)
        self.edges: list[list[int | None]] = []
        self.leaves: dict[int, torch.Tensor] = {}
        for number, node in enumerate(self.nodes):
            targets: list[int | None] = []
            for target, _ in node.next_functions:
                if target is not None and target not in numbers:
                    numbers[target] = len(self.nodes)
                    self.nodes.append(target)
                targets.append(numbers.get(target))
            self.edges.append(targets)
            if not targets and (leaf := leaf_of(node)) is not None:
                self.leaves[number] = leaf
            if number - len(self.leaves) > MOST_NODES:
                raise TooDeep
        self.numbers = numbers
        #: For each watched node, in the order they ran: the sizes of what came in and what went out.
        self.flows: dict[int, tuple[list[Reading], list[Reading]]] = {}
        self.watched_all = False
        self._hooks: list[Any] = []
        self._fault: Exception | None = None

    def is_tame(self, number: int) -> bool:
        node = self.nodes[number]
        kind: type = type(node)
        return _is_tame_kind(kind) or is_polynomial(node)

    def watch(self, meter: Meter, *, thoroughly: bool) -> None:
        self.watched_all = thoroughly

        def hook_for(number: int) -> Any:
            def hook(results: Any, given: Any) -> None:
                try:
                    readings = meter.sizes((*given, *results))
                    self.flows[number] = readings[: len(given)], readings[len(given) :]
                except Exception as fault:  # Raised again by `unwatch`, where the script cannot see it.
                    self._fault = fault

            return never_compile(hook, nor_callees=True)

        for number, node in enumerate(self.nodes):
            if number not in self.leaves and (thoroughly or not self.is_tame(number)):
                self._hooks.append(node.register_hook(hook_for(number)))

    def unwatch(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        if self._fault is not None:
            raise self._fault

    def reachable(self, refusals: dict[Any, set[int]]) -> list[int]:
        """The nodes that got a gradient, when some returned `None` at these positions."""
        if not refusals:
            return list(range(len(self.nodes)))
        found = list(range(self.root_count))
        seen = set(found)
        for number in found:
            refused = refusals.get(self.nodes[number], ())
            for position, target in enumerate(self.edges[number]):
                if target is not None and target not in seen and position not in refused:
                    seen.add(target)
                    found.append(target)
        return found

    def first_nonfinite(self) -> int | None:
        for number, (given, results) in self.flows.items():
            wanted = [result for result, target in zip(results, self.edges[number]) if target is not None]
            if not any(reading.health for reading in given) and any(reading.health for reading in wanted):
                return number
        return None

    def zero_origins(self) -> dict[int, tuple[int, bool]]:
        """For each node that got only zeros: the node to blame, and whether it happened just before that one."""
        origins: dict[int, tuple[int, bool]] = {}
        for number, (given, results) in self.flows.items():
            origin = origins.setdefault(number, (number, True)) if _all_zero(given) else (number, False)
            for result, target in zip(results, self.edges[number]):
                if target is not None and result.size == 0:
                    origins.setdefault(target, origin)
        unwatched = [number for number in origins if number not in self.flows]
        for number in unwatched:
            for target in self.edges[number]:
                if target is not None and target not in origins and target not in self.flows:
                    origins[target] = origins[number]
                    unwatched.append(target)
        return origins

    def guess_forward_nonfinite(self) -> int | None:
        """Before an untraced backward: go by the earliest non-finite tensor that a node saved."""
        meter = Meter()
        saved = [saved_tensors(node) for node in self.nodes]
        readings = [dict(zip(tensors, meter.sizes(tensors.values()))) for tensors in saved]
        meter.read()
        spoiled = [
            n for n, each in enumerate(readings) if any(r.health is not Health.FINITE for r in each.values())
        ]
        witness = min(spoiled, key=lambda number: node_number(self.nodes[number]), default=0)
        if spoiled and all(name.startswith("result") for name, r in readings[witness].items() if r.health):
            return witness
        earlier = [witness]
        for number in earlier:
            if (number != witness or not spoiled) and not self.is_tame(number):
                return number
            earlier += [
                target for target in self.edges[number] if target is not None and target not in earlier
            ]
        return witness

    def guess_backward_nonfinite(self, healthy: set[int]) -> int | None:
        """After an untraced backward: the first risky node beneath which no leaf stayed finite."""
        clean = set(healthy)
        order = sorted(range(len(self.nodes)), key=lambda number: node_number(self.nodes[number]))
        for number in order:
            if not clean.isdisjoint(self.edges[number]):
                clean.add(number)
        suspects = [number for number in reversed(order) if number not in clean and not self.is_tame(number)]
        singular = [n for n in suspects if node_kind(type(self.nodes[n]).__name__) in _SINGULAR]
        return next(iter(singular or suspects), None)


#: Finite where their derivative is not.
_SINGULAR = frozenset(
    {"Sqrt", "Pow", "Acos", "Asin", "Acosh", "Atan2", "Std", "Hypot", "LinalgSvd", "LinalgEigh"}
)


@functools.lru_cache(maxsize=512)
def _is_tame_kind(kind: type) -> bool:
    return node_kind(kind.__name__) in TAME_NODES and not issubclass(kind, BackwardCFunction)


def _all_zero(readings: list[Reading]) -> bool:
    sizes = [reading.size for reading in readings if reading.size is not None]
    return bool(sizes) and not any(sizes)
