"""Compares what a checkpoint's function gives in the forward pass with what it gives when it is run again."""

import functools
import sys
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrules._torch import checkpoints, functorch
from torchrules._torch.autograd_graph import function_of, in_backward
from torchrules._torch.eager import version, view_base
from torchrules._torch.probes import is_recording_program, memory_of
from torchrules.diagnostics._record.facts import LeafFacts, Measurement, Recomputation
from torchrules.diagnostics._record.inventory import Inventory
from torchrules.diagnostics._record.measuring import sample_of
from torchrules.diagnostics._record.patches.listener import Ending, Listener
from torchrules.diagnostics._record.sites import nearest_user_site
from torchrules.diagnostics._record.stacks import Site
from torchrules.diagnostics._record.tracing.operands import Operands
from torchrules.diagnostics._record.tracing.provenance import Provenance

_MOST_AT_A_LINE = 32
_MOST_TENSORS = 64
_TOO_MANY = (
    f"whether a checkpoint recomputes the same tensors after its first {_MOST_TENSORS}; "
    "a checkpoint around each layer would show it"
)


class _Saved(NamedTuple):
    """What is kept of one tensor of a checkpoint's forward pass."""

    site: Site | None
    shape: torch.Size
    sample: Tensor | None
    memory: weakref.ref[torch.UntypedStorage] | None
    leaf: LeafFacts | None
    #: How far the op that saved it then changed it.
    filled: Measurement | None = None


class Checkpoints(Listener):
    def __init__(self, inventory: Inventory, values: Provenance) -> None:
        self._run, self._schedule, self._values = inventory.run, inventory.schedule, values
        self._leaves, self._meter = inventory.leaves, inventory.meter

    def checkpoint(self, frame: Any) -> Ending | None:
        """Follow a checkpoint that is not reentrant, by the tensors that are saved inside it."""
        record = self._new()
        if record is None:
            return None
        first: dict[int, _Saved] = {}

        def saved(position: int, tensor: Tensor) -> None:
            if len(first) < _MOST_TENSORS:
                first[position] = self._describe(tensor, nearest_user_site(sys._getframe(1)))
                if tensor.is_floating_point() and not tensor.requires_grad and not tensor.is_inference():
                    self._values.here.after_op.append(
                        functools.partial(look_again, position, tensor, version(tensor))
                    )
            else:
                self._run.could_not_see(_TOO_MANY)

        def look_again(position: int, tensor: Tensor, count: int) -> None:
            """An op may save a buffer and only then fill it, as `rrelu` does with its noise."""
            before = first.get(position)
            sample = sample_of(tensor) if version(tensor) == count else None
            if before and before.sample is not None and sample is not None:
                first[position] = before._replace(
                    sample=sample, filled=self._meter.changes(before.sample, sample)
                )

        def finish(result: Any, error: BaseException | None) -> None:
            record.restores_rng = checkpoints.frame_restores_rng(frame)
            recomputed = self.contained(lambda again: self._compare(record, first, again))
            checkpoints.follow_frame(frame, self.contained(saved), recomputed)

        return finish

    def follow_call(self) -> Ending | None:
        """Follow a reentrant checkpoint, by its results."""
        record = self._new()
        if record is None:
            return None

        def finish(result: Any, error: BaseException | None) -> None:
            outputs = Operands((result,)).tensors
            node = next((each.grad_fn for each in outputs if each.grad_fn is not None), None)
            if node is None or not checkpoints.is_reentrant(function_of(node)):
                return
            if len(outputs) > _MOST_TENSORS:
                self._run.could_not_see(_TOO_MANY)
            first = {at: self._describe(each, None) for at, each in enumerate(outputs[:_MOST_TENSORS])}

            def recomputed(again: Any) -> None:
                self._compare(record, first, dict(enumerate(Operands((again,)).tensors)))

            record.restores_rng = checkpoints.follow_node(node, self.contained(recomputed))

        return finish

    def _new(self) -> Recomputation | None:
        """A record for the checkpoint that begins now, or `None` if it is not to be followed."""
        if not self._schedule.tracing or in_backward() or is_recording_program() or functorch.depth():
            return None
        site = nearest_user_site(sys._getframe(1))
        is_known = sum(each.site is site for each in self._run.recomputations) >= _MOST_AT_A_LINE
        return None if is_known else Recomputation(site)

    def _describe(self, tensor: Tensor, site: Site | None) -> _Saved:
        memory = memory_of(tensor)
        shape = torch.Size() if tensor.is_nested else tensor.shape
        return _Saved(
            site,
            shape,
            sample_of(tensor),
            None if memory is None else weakref.ref(memory),
            self._parameter(tensor),
        )

    def _parameter(self, tensor: Tensor) -> LeafFacts | None:
        base = view_base(tensor)
        leaf = self._leaves.table.get(tensor if base is None else base)
        return leaf if leaf and leaf.is_parameter else None

    def _compare(self, record: Recomputation, first: dict[int, _Saved], again: dict[int, Tensor]) -> None:
        """Record how far each recomputed tensor is from the first one at its position."""
        for position in sorted(first.keys() & again.keys()):
            before, tensor = first[position], again[position]
            # A parameter, an input or a running statistic was not recomputed.
            if before.memory and before.memory() is memory_of(tensor):
                continue
            after = self._describe(tensor, None)
            if before.leaf and not record.replaced:
                others = (
                    leaf for each, leaf in self._leaves.table.items() if memory_of(each) is memory_of(tensor)
                )
                record.replaced = next(
                    ((before.leaf, leaf) for leaf in others if leaf is not before.leaf), None
                )
            if before.shape != after.shape:
                record.differences.append((before.site, Measurement(1.0), 0))
            elif before.sample is not None and after.sample is not None:
                eps = max(
                    torch.finfo(each.dtype).eps if each.is_floating_point() else 0
                    for each in (before.sample, after.sample)
                )
                distance = self._meter.distance(before.sample, after.sample)
                record.differences.append((before.site, distance, eps))
                if before.filled:
                    record.filled_late.append((before.filled, distance))
        if first:
            self._run.recomputations.append(record)
        first.clear()
