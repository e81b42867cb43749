"""One backward graph: its nodes and edges, and the sizes of what flows along them."""

import collections
import functools
from collections.abc import Container, Iterable, Sequence
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from torchrules._torch.autograd_graph import free_without_recursion, is_polynomial, leaf_of
from torchrules._torch.frames import never_compile
from torchrules._torch.probes import storage_of
from torchrules.diagnostics._collections import reached_from
from torchrules.diagnostics._record.facts import Measurement, Origin, Value
from torchrules.diagnostics._record.measuring import Meter
from torchrules.diagnostics._record.op_kinds import TAME_NODES, node_kind
from torchrules.diagnostics._record.tracing.provenance import Provenance
from torchrules.diagnostics._record.weak_table import WeakTable

#: A larger graph costs too much time and memory to walk.
MOST_NODES = 25_000
_TOO_DEEP = (
    f"the inside of a backward graph of more than {MOST_NODES:,} nodes; the gradients were still checked, "
    "and a shorter sequence or smaller model would show the rest"
)


class TooLarge(Exception):
    """The graph has too many nodes to walk. The message says what is then not checked."""


class BackwardGraph:
    """The nodes behind some roots, numbered from those. `edges[n]` lists where node n sends each of its results."""

    def __init__(self, roots: Sequence[Any]) -> None:
        starts = (root.grad_fn if isinstance(root, torch.Tensor) else root.node for root in roots)
        numbers = {node: number for number, node in enumerate(dict.fromkeys(filter(None, starts)))}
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
                free_without_recursion(self.nodes)
                raise TooLarge(_TOO_DEEP)
        self.numbers = numbers
        free_without_recursion(self.nodes)
        #: For each watched node, in the order they ran: the sizes of what came in and what went out.
        self.flows: dict[int, tuple[list[Measurement], list[Measurement]]] = {}
        self.arrivals: dict[int, Measurement] = {}
        #: For each watched custom node, the edges that carried nothing once the script's hooks on it had run.
        self.sent_none: dict[Any, set[int]] = {}
        self.watched_all = False
        #: The memory that a watched node sent along more than one edge, as a sum's derivative does.
        self._shared: WeakTable[bool] = WeakTable()
        self._hooks: list[Any] = []
        self._makers: list[Value | None] | None = None
        self._fault: Exception | None = None

    def makers(self, values: Provenance) -> list[Value | None]:
        """For each node the value whose op made it, or for a leaf's its own. Ask only once the nodes are labelled."""
        if self._makers is None:
            self._makers = [
                values.of(self.leaves[number]) if number in self.leaves else values.maker(node)
                for number, node in enumerate(self.nodes)
            ]
        return self._makers

    def is_tame(self, number: int) -> bool:
        """Whether the node turns finite gradients into others only by overflow."""
        node = self.nodes[number]
        kind: type = type(node)
        return _is_tame_kind(kind) or is_polynomial(node)

    def watch(self, meter: Meter, *, thoroughly: bool) -> None:
        """Hook the nodes to fill `flows`: all of them if `thoroughly`, or else those that are not tame."""
        self.watched_all = thoroughly

        def hook_for(number: int) -> Any:
            def hook(results: Any, given: Any) -> None:
                try:
                    readings = meter.sizes((*given, *results))
                    self.flows[number] = readings[: len(given)], readings[len(given) :]
                    if isinstance(node := self.nodes[number], BackwardCFunction):
                        self.sent_none[node] = {at for at, each in enumerate(results) if each is None}
                    if len(results) > 1:
                        self._note_shared(number, results)
                except Exception as fault:  # Raised again by `unwatch`, where the script cannot see it.
                    self._fault = fault

            return never_compile(hook, nor_callees=True)

        for number, node in enumerate(self.nodes):
            if number not in self.leaves and (thoroughly or not self.is_tame(number)):
                self._hooks.append(node.register_hook(hook_for(number)))

    def watch_arrival(self, meter: Meter, number: int) -> None:
        """Measure a leaf's gradient on its way in, where a hook will take it out of `.grad`."""

        def hook(given: Any) -> None:
            try:
                (self.arrivals[number],) = meter.sizes(given)
            except Exception as fault:
                self._fault = fault

        self._hooks.append(self.nodes[number].register_prehook(never_compile(hook, nor_callees=True)))

    def _note_shared(self, number: int, results: Sequence[Any]) -> None:
        sent = [
            storage_of(result) for result, target in zip(results, self.edges[number]) if target is not None
        ]
        times = collections.Counter(map(id, sent))
        for storage in sent:
            if storage is not None and times[id(storage)] > 1:
                self._shared.set(storage, True)

    def is_shared(self, cotangent: torch.Tensor) -> bool:
        """Whether another branch of the graph may hold the memory of `cotangent`. Every node must be watched."""
        storage = storage_of(cotangent)
        return storage is None or bool(self._shared.get(storage))

    def unwatch(self) -> None:
        """Remove the hooks, and raise whatever one of them failed with."""
        while self._hooks:
            self._hooks.pop().remove()
        if self._fault is not None:
            raise self._fault

    def leaves_among(self, numbers: Iterable[int]) -> list[torch.Tensor]:
        """The leaf tensors whose nodes are among these."""
        return [self.leaves[number] for number in numbers if number in self.leaves]

    def beneath(self, number: int) -> list[int]:
        """The numbers of this node and of all that it sends a gradient to."""
        return reached_from([number], lambda each: self._targets(each, ()))

    def reachable(self, refusals: dict[Any, set[int]]) -> list[int]:
        """The nodes that got a gradient, given the positions at which some custom nodes returned `None`."""
        if not any(refusals.values()):
            return list(range(len(self.nodes)))
        return reached_from(
            range(self.root_count), lambda each: self._targets(each, refusals.get(self.nodes[each], ()))
        )

    def origin(self, number: int, values: Provenance | None, before_node: bool = False) -> Origin:
        """A node as the facts name it: by the value that made it or, in an untraced pass, by its place."""
        node = self.nodes[number]
        if values is None:
            return Origin(type(node).__name__, None, guessed=(len(self.nodes), number))
        return Origin(type(node).__name__, values.maker(node), before_node)

    def _targets(self, number: int, refused: Container[int]) -> list[int]:
        return [to for at, to in enumerate(self.edges[number]) if to is not None and at not in refused]


@functools.lru_cache(maxsize=512)
def _is_tame_kind(kind: type) -> bool:
    return node_kind(kind.__name__) in TAME_NODES and not issubclass(kind, BackwardCFunction)
