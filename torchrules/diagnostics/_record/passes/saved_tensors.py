"""What became of the tensors that graph nodes saved: freed, or overwritten with or without autograd noticing."""

import functools
import re
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchrules._torch.autograd_graph import node_number, refusals_to_unpack, saved_tensors
from torchrules._torch.eager import version
from torchrules._torch.probes import Invisible, memory_of
from torchrules.diagnostics._record.facts import (
    HiddenWrite,
    Origin,
    Overwritten,
    Pass,
    RuleFacts,
    RunFacts,
    Value,
    Write,
)
from torchrules.diagnostics._record.inventory.leaves import Leaves
from torchrules.diagnostics._record.measuring import Meter, layout_of, sample_of
from torchrules.diagnostics._record.passes.graph import BackwardGraph
from torchrules.diagnostics._record.patches.listener import Listener
from torchrules.diagnostics._record.sites import frames_from
from torchrules.diagnostics._record.stacks import Site
from torchrules.diagnostics._record.tracing.provenance import Provenance
from torchrules.diagnostics._record.variables import assignment_of, named_objects

_MOST_RECORDS = 64
_VERSIONS = re.compile(r"is at version (\d+); expected version (\d+)")


class SavedMemory:
    """Looks in one traced pass for writes to saved tensors that autograd's version check does not see."""

    def __init__(
        self, run: RunFacts, graph: BackwardGraph, values: Provenance, meter: Meter, listener: Listener
    ) -> None:
        self._contained = listener.contained
        self._found = run.hidden_writes
        self._graph = graph
        self._values = values
        self._meter = meter

    @functools.cached_property
    def _savers(self) -> dict[torch.UntypedStorage, list[tuple[Any, Value]]]:
        """For each piece of memory, the nodes that saved it, each with the value that made it."""
        savers: dict[torch.UntypedStorage, list[tuple[Any, Value]]] = {}
        for node, maker in zip(self._graph.nodes, self._graph.makers(self._values)):
            if maker is None or maker.leaf:
                continue
            for tensor in saved_tensors(node).values():
                if (memory := memory_of(tensor)) is not None:
                    savers.setdefault(memory, []).append((node, maker))
        return savers

    def before_pass(self) -> None:
        """Look for writes through `.data`, or by a Function's forward, since each tensor was saved."""
        for memory, savers in self._savers.items() if self._values.has_hidden_writes else ():
            hidden = [each for each in self._values.writes.get(memory) or () if each.is_hidden]
            for write in [each for each in hidden if not each.before] or hidden:
                node, saver = next((pair for pair in savers if pair[1].serial < write.serial), (None, None))
                if saver and write.before:
                    self._compare_when_used(node, saver, write, memory)
                elif saver:
                    self._note(write.site, HiddenWrite(saver, write))

    def _compare_when_used(self, node: Any, saver: Value, write: Write, memory: torch.UntypedStorage) -> None:
        """Compare a Function's input with its sample only as the node runs, since a backward may have put it back."""
        assert write.before
        layout, before = write.before.layout, write.before.values
        with Invisible():
            saved = [
                t.detach()
                for t in saved_tensors(node).values()
                if memory_of(t) is memory and layout_of(t) == layout
            ]

        def compare(cotangents: Any) -> None:
            if saved and (after := sample_of(saved.pop())) is not None:
                self._note(
                    (write.site, saver.site), HiddenWrite(saver, write, self._meter.distance(before, after))
                )

        node.register_prehook(self._contained(compare))

    def around_backward(self, rule: RuleFacts, node: Any) -> Callable[[], None]:
        """Sample what a custom node shares with nodes that run after it. The result compares, once it has run."""
        samples = []
        for tensor in saved_tensors(node).values():
            memory = memory_of(tensor)
            savers = self._savers.get(memory, []) if memory is not None else []
            saver = next((maker for other, maker in savers if node_number(other) < node_number(node)), None)
            if saver and (rule, saver.site) not in self._found and (sample := sample_of(tensor)) is not None:
                samples.append((saver, tensor, sample))

        def compare() -> None:
            for saver, tensor, before in samples:
                if (after := sample_of(tensor)) is not None:
                    self._note(
                        (rule, saver.site), HiddenWrite(saver, rule, self._meter.distance(before, after))
                    )

        return compare

    def _note(self, key: object, write: HiddenWrite) -> None:
        if len(self._found) < _MOST_RECORDS:
            self._found.setdefault(key, write)


def examine_failure(record: Pass, graph: BackwardGraph, leaves: Leaves, values: Provenance | None) -> None:
    """Note which nodes of a pass that raised were freed, and which saved tensor was changed.

    `values` is `None` if the pass was not traced.
    """
    versions = _VERSIONS.search(record.error)
    untraced: set[int] = set()
    # The engine runs the newest node first, so of several with the same complaint that one raised.
    for number, node in sorted(enumerate(graph.nodes), key=lambda pair: -node_number(pair[1])):
        maker = values.maker(node) if values else None
        if node.name().endswith("NotImplemented"):
            record.unimplemented = record.unimplemented or maker
        for complaint, tensor in refusals_to_unpack(node):
            own = _VERSIONS.search(complaint)
            if own is None and maker is not None:
                record.freed.add(maker)
            elif own is None:
                untraced.add(number)
            if not (own and versions) or tensor is None or record.overwritten:
                continue
            if complaint.partition(" Hint")[0] in record.error and version(tensor) == int(own[1]):
                saver = graph.origin(number, values)
                record.overwritten = _overwritten(saver, tensor, int(own[2]), leaves, values)
    if untraced:
        record.carrier = _carrier(graph, untraced)


def _carrier(graph: BackwardGraph, freed: set[int]) -> Site | None:
    """The line that assigned the oldest of the script's tensors from which a pass gets to one of these nodes."""
    frames = frames_from(sys._getframe())
    held = [
        each
        for _, each in named_objects(frames)
        if isinstance(each, Tensor) and each.grad_fn in graph.numbers
    ]
    for tensor in sorted(held, key=lambda each: node_number(each.grad_fn)):
        number = graph.numbers[tensor.grad_fn]
        if number >= graph.root_count and not freed.isdisjoint(graph.beneath(number)):
            return assignment_of(tensor, frames)
    return None


def _overwritten(
    saver: Origin, tensor: Tensor, saved: int, leaves: Leaves, values: Provenance | None
) -> Overwritten:
    memory = memory_of(tensor)
    if memory is None:
        return Overwritten(saver, None, None, True)
    leaf = next((leaf for each, leaf in leaves.table.items() if memory_of(each) is memory), None)
    log = (values.writes.get(memory) if values else None) or ()
    write = next((each for each in log if saved < each.version <= version(tensor) and not each.before), None)
    return Overwritten(saver, leaf, write, write is None or write.version > saved + 1)
