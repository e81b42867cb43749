"""Checks one backward pass: who got a gradient, how large, and through which values."""

import threading
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torchrules._torch.autograd_graph import function_of, next_node_number
from torchrules._torch.probes import unbatched
from torchrules.diagnostics._record.facts import (
    Backprop,
    Derivative,
    JournalEntry,
    LeafFacts,
    Measurement,
    Origin,
    Pass,
    RuleCall,
    RuleFacts,
    Value,
)
from torchrules.diagnostics._record.inventory import Inventory
from torchrules.diagnostics._record.loss_terms import split_loss
from torchrules.diagnostics._record.passes import origins
from torchrules.diagnostics._record.passes.graph import BackwardGraph
from torchrules.diagnostics._record.passes.saved_tensors import SavedMemory, examine_failure
from torchrules.diagnostics._record.passes.spot_check import Suspect
from torchrules.diagnostics._record.stacks import user_site
from torchrules.diagnostics._record.tracing.provenance import Provenance

#: Each tensor that a pass reached, its facts, and its gradient unless a hook has taken that away.
Gradients = list[tuple[Tensor, LeafFacts, Tensor | None]]


class PassCheck:
    """Fills in the `Pass` of one backward pass. It is made just before the engine runs, and finished just after."""

    def __init__(
        self,
        record: Pass,
        roots: Sequence[Any],
        graph: BackwardGraph | None,
        inventory: Inventory,
        values: Provenance | None,
    ) -> None:
        self.record = record
        self.graph = graph
        self.thread = threading.get_ident()
        record.traced = values is not None
        #: Each custom node that ran, with the dtype of each result, or `None` where it returned that.
        self.returned: list[tuple[Any, RuleFacts, list[object]]] = []
        #: The leaves of passes that ran inside this one, as reentrant checkpoints do.
        self.nested: list[Tensor] = []
        self.rules: set[RuleFacts] = set()
        self.inputs: list[tuple[Tensor, LeafFacts]] = []
        self.entry: JournalEntry | None = None
        self.saved: SavedMemory | None = None
        #: Every custom node in the graph was heard, so a leaf that is reachable has been sent a gradient.
        self._is_all_seen = False
        self._leaves, self._meter = inventory.leaves, inventory.meter
        self._values, self._optimizers = values, inventory.run.optimizers
        self._first_node = next_node_number()
        tensors = [root for root in roots if isinstance(root, Tensor)]
        self._leaf_roots = [root for root in tensors if root.requires_grad and root.is_leaf]
        #: The script gave the cotangents, and may use them again.
        self.is_seeded = any(root.numel() > 1 for root in tensors)
        self._losses = self._meter.sizes(tensors)
        record.graphless = len(tensors) == len(roots) and not any(root.requires_grad for root in tensors)
        if values is not None:
            record.roots = [value for root in tensors if (value := values.of(root))]
            if graph is not None:
                values.label(graph.nodes, graph.edges, record.roots)
        self.parts = split_loss(record.roots) if record.accumulates else []
        for value, reading in zip(record.roots, self._losses) if len(record.roots) == len(tensors) else ():
            value.reading = value.reading or reading
        #: Once it is finished: the nodes that got a gradient.
        self.reachable: list[int] = []

    def guess_nonfinite_origin(self) -> None:
        """Guess where the loss of an untraced pass stopped being finite, from the tensors that its nodes saved."""
        if self.graph is not None and (number := origins.guess_forward_nonfinite(self.graph)) is not None:
            self.record.nonfinite_origin = self.graph.origin(number, self._values)

    def suspects(self) -> dict[bool, Suspect]:
        """The likeliest origin of a NaN in a later pass like this one, by whether its loss is finite."""
        graph = self.graph
        if graph is None:
            return {}
        found = {}
        for is_finite in (True, False):
            if (number := origins.guess_from_structure(graph, loss_is_finite=is_finite)) is not None:
                beneath = graph.beneath(number) if is_finite else range(len(graph.nodes))
                leaves = list(map(self._leaves.of, graph.leaves_among(beneath)))
                found[is_finite] = Suspect(graph.origin(number, None), leaves)
        return found

    def ask(self, tensor: Tensor, leaf: LeafFacts) -> None:
        """Note that the tensor is among the pass's `inputs`."""
        leaf.events.add("asked for")
        self.inputs.append((tensor, self._leaves.enlist(leaf)))
        value = self._values and self._values.of(tensor)
        if value:
            self.record.asked[value] = leaf

    def finish(self, results: Any, *, create_graph: bool, compare_values: bool) -> None:
        """Measure the gradients, with one read from the device, and log them with their leaves."""
        record, graph = self.record, self.graph
        arrivals: dict[int, Measurement] = {}
        if graph is not None:
            graph.unwatch()
            arrivals = {id(graph.leaves[number]): size for number, size in graph.arrivals.items()}
            self.reachable = graph.reachable(self._refusals() | graph.sent_none)
            if any(leaf.grad is None for leaf in graph.leaves_among(self.reachable)):
                heard = {node for node, _, _ in self.returned}
                self._is_all_seen = all(node in heard or function_of(node) is None for node in graph.nodes)
        gradients = [] if record.failed else self._gradients(results)
        readings = self._meter.sizes(gradient for _, _, gradient in gradients)
        readings = [
            arrivals.get(id(tensor), size) if held is None else size
            for (tensor, _, held), size in zip(gradients, readings)
        ]
        watched = self._leaves.watch_values(self._meter, thoroughly=compare_values)
        self._meter.read()
        self._leaves.note_changes(watched, record.index)
        record.loss = max((reading.health for reading in self._losses), default=record.loss)
        for (_, leaf, _), reading in zip(gradients, readings):
            record.received.add(leaf)
            self._leaves.received(leaf, reading, record)
            if self.entry:
                self.entry.after[leaf] = reading
        if self._values is not None:
            self._mark_reached(self._values)
            if not record.failed:
                self._describe_results(self._values, results, create_graph)
                steps = {optimizer: optimizer.steps for optimizer in self._optimizers}
                backprop = Backprop(record.index, record.stack, record.keeps_graph, steps)
                for value in record.reached:
                    value.backprop, value.first_backprop = backprop, value.first_backprop or backprop
        if graph is not None and record.failed:
            examine_failure(record, graph, self._leaves, self._values)
        if graph is not None:
            self._find_origins(graph, gradients, readings)

    def _refusals(self) -> dict[Any, set[int]]:
        """Return the edges along which each custom node sent `None`, and note gradients of another dtype."""
        refusals: dict[Any, set[int]] = {}
        for node, rule, results in self.returned:
            maker = self._values.maker(node) if self._values else None
            if maker and maker.call and maker.call.rule is rule:
                _note_results(maker.call, results)
            # Only tensors have edges, and the arguments that need a gradient are those with a live one.
            edges = [
                position for position, (target, _) in enumerate(node.next_functions) if target is not None
            ]
            needed = [result for result, needs in zip(results, node.needs_input_grad) if needs]
            if len(edges) == len(needed) and None in needed:
                refusals[node] = {edge for edge, result in zip(edges, needed) if result is None}
        return refusals

    def _gradients(self, results: Any) -> Gradients:
        """The gradients that this pass returned, or left in `.grad`."""
        if not self.record.accumulates:
            answers = zip(self.inputs, results or ())
            return [(tensor, leaf, gradient) for (tensor, leaf), gradient in answers if gradient is not None]
        if self.graph is None:
            tensors = [tensor for tensor, _ in self._leaves.table.items() if tensor.is_leaf]
        else:
            tensors = self.graph.leaves_among(self.reachable)
        unique = {id(tensor): tensor for tensor in (*tensors, *self.nested, *self._leaf_roots)}
        if self.record.selective:
            unique = {id(tensor): tensor for tensor, _ in self.inputs if id(tensor) in unique}
        found: Gradients = []
        for tensor in unique.values():
            leaf = self._leaves.of(tensor)
            gradient = tensor.grad
            if gradient is not None:
                found.append((tensor, leaf, gradient))
            elif self.graph is not None and leaf.steps["applied"].last >= self.record.index - 1 > 0:
                self.record.received.add(leaf)  # A hook has stepped and cleared it already.
            elif self.graph is not None and leaf.is_parameter and self._is_all_seen:
                leaf.events.add("grad moved")
                found.append((tensor, leaf, None))
        return found

    def _mark_reached(self, values: Provenance) -> None:
        """Fill `record.reached` with the values whose nodes got a gradient."""
        record, graph = self.record, self.graph
        if graph is not None:
            record.reached.update(filter(None, map(graph.makers(values).__getitem__, self.reachable)))
        # Values that own no node, or whose graph was not walked, are reached if what they fed is.
        waiting = [root for root in record.roots if root.tracked]
        record.reached.update(waiting)
        seen = set(waiting)
        for value in waiting:
            for parent in () if value.leaf else value.parents:
                if parent.tracked and parent not in seen:
                    if graph is None or parent.op == "unseen" or parent.leaf in record.received:
                        record.reached.add(parent)
                    if parent in record.reached:
                        seen.add(parent)
                        waiting.append(parent)

    def _describe_results(self, values: Provenance, results: Any, create_graph: bool) -> None:
        """Make values for what `autograd.grad` returned, and for the nodes that `create_graph` made."""
        record = self.record
        derivative = Derivative(
            create_graph,
            any(leaf.is_weight for _, leaf in self.inputs),
            all(tensor.is_leaf for tensor, _ in self.inputs),
            self.rules,
            frozenset(record.asked),
        )
        made: dict[bool, Value] = {}
        outputs = [] if record.accumulates else [result for result in results or () if result is not None]
        kinds = {unbatched(output).requires_grad for output in outputs}
        for tracked in kinds | {True} if create_graph else kinds:
            value = made[tracked] = values.new(
                "autograd.grad", user_site(record.stack), tuple(record.roots), tracked
            )
            value.derivative, value.stack = derivative, record.stack
            if tracked:
                values.made_nodes(value, self._first_node, next_node_number())
                if self.graph and not all(output.is_cpu for output in outputs):
                    values.made_elsewhere(value, list(map(unbatched, outputs)), self.graph.numbers)
        for output in outputs:
            if not (output.requires_grad and output.is_leaf):
                values.assign(output, made[unbatched(output).requires_grad])

    def _find_origins(self, graph: BackwardGraph, gradients: Gradients, readings: list[Measurement]) -> None:
        """Find the node at which each zero or non-finite gradient became so."""
        record = self.record
        if any(reading.health for reading in readings) and record.nonfinite_origin is None:
            number = origins.first_nonfinite(graph)
            if self._values is None:
                finite = {id(tensor) for (tensor, _, _), size in zip(gradients, readings) if not size.health}
                healthy = {number for number, leaf in graph.leaves.items() if id(leaf) in finite}
                number = origins.guess_backward_nonfinite(graph, healthy)
            if number is not None:
                record.nonfinite_origin = graph.origin(number, self._values)
        zeroed = [
            (tensor, leaf) for (tensor, leaf, _), reading in zip(gradients, readings) if reading.size == 0
        ]
        if zeroed and self._values is not None:
            found = origins.zero_origins(graph)
            numbers = {id(tensor): number for number, tensor in graph.leaves.items()}
            complete = graph.watched_all
            for tensor, leaf in zeroed:
                own = numbers.get(id(tensor)) if tensor.is_leaf else graph.numbers.get(tensor.grad_fn)
                if own in found and (complete or not found[own][1]):
                    number, before_node = found[own]
                    leaf.gradients["zero"].detail = graph.origin(number, self._values, before_node)
                elif complete:
                    origin = Origin("AccumulateGrad", self._values.of(tensor), before_node=True)
                    leaf.gradients["zero"].detail = origin


def _note_results(call: RuleCall, results: list[object]) -> None:
    """Note the inputs for which the call's backward returned `None`, or a gradient of another dtype."""
    for source, dtype, result in zip(call.inputs, call.dtypes, results):
        if source and source.tracked:
            if result is None:
                call.refused.add(source)
            elif result != dtype:
                call.rule.events.add("other dtype", detail=(str(dtype), str(result)))
