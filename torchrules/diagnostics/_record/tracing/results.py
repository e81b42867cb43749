"""Makes a `Value` for what an op returned, or changed in place."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchrules._structures.dtypes import is_inexact
from torchrules._torch.autograd_graph import next_node_number
from torchrules._torch.eager import view_base
from torchrules._torch.patch_points import SCALER_FILES, STATE_LOADER
from torchrules._torch.probes import unbatched
from torchrules.diagnostics._record import op_kinds as kinds
from torchrules.diagnostics._record.facts import Foreign, GradSwitch, LeafFacts, Measurement, Value
from torchrules.diagnostics._record.inventory import Inventory
from torchrules.diagnostics._record.sites import frames_from, nearest_user_site, site_of, stack_from
from torchrules.diagnostics._record.stacks import Site
from torchrules.diagnostics._record.tracing.direct_calls import DirectCalls
from torchrules.diagnostics._record.tracing.operands import Operands, TracedOp, is_scalar
from torchrules.diagnostics._record.tracing.provenance import Provenance
from torchrules.diagnostics._record.variables import holds_any

_UNKNOWN_SWITCH = GradSwitch(None, "no_grad")
_MOST_THOROUGH_OPS = 50


class Results:
    def __init__(self, inventory: Inventory, values: Provenance, direct: DirectCalls) -> None:
        self._run, self._schedule, self._meter = inventory.run, inventory.schedule, inventory.meter
        self._values, self._direct = values, direct
        self._handed_at_by_site: dict[Site | None, Site | None] = {}

    def measure_operands(self, op: TracedOp) -> tuple[Measurement, ...] | None:
        """The sizes of an op's operands, or `None` if it is not measured. Call this before the op runs."""
        tracked = torch.is_grad_enabled() and any(parent.tracked for parent in op.parents)
        if not tracked and op.name not in kinds.RISKY:
            return None
        only_data = not self._measures(op)
        readings, unmeasured = [], {}
        for tensor, source in zip(op.operands.tensors, op.sources):
            if source is not None and source.reading is not None:
                readings.append(source.reading)
            elif not (only_data and source is not None and source.tracked):
                unmeasured[id(tensor)] = tensor
        return (*readings, *self._meter.sizes(unmeasured.values())) if unmeasured else tuple(readings)

    def record(self, op: TracedOp, result: Any) -> None:
        """Assign a value to each new tensor that an op returned."""
        outputs = [result] if isinstance(result, Tensor) else Operands((result,)).tensors
        made: dict[bool, Value | None] = {}
        for output in outputs:
            if id(output) in map(id, op.operands.tensors):
                continue
            inner = unbatched(output)
            if inner.requires_grad and inner.is_leaf and view_base(inner) is None:
                self._record_leaf(op, inner)
                continue
            tracked = inner.requires_grad and torch.is_grad_enabled()
            value = made[tracked] = made.get(tracked) or self.describe(op, inner, tracked)
            if value is not None:
                self._values.assign(inner, value)
                if op.name in kinds.ALIASES:
                    self._values.share(inner, op.operands.tensors[0])

    def describe(self, op: TracedOp, output: Tensor, tracked: bool) -> Value | None:
        """Make the value for one result of an op, or return `None` if that is plain data."""
        parents = op.parents
        foreign: Foreign = None
        if self._values.escapes.any():
            foreign = "data" if len(parents) < len(op.sources) else op.operands.foreign
        if not (parents or tracked or foreign or op.name in kinds.RISKY):
            return None
        known = self._values.here.caller
        value = self._values.new(op.name, nearest_user_site(op.caller, known), parents, tracked)
        value.foreign, value.in_place = foreign, op.in_place
        value.scaled = value.scaled or op.caller.f_code.co_filename.endswith(SCALER_FILES)
        value.scalar = is_scalar(output)
        value.floating = is_inexact(output)
        loses_history = not tracked and any(parent.tracked for parent in parents)
        if loses_history or foreign:
            value.stack = stack_from(op.caller)
        if value.live and not tracked and not torch.is_grad_enabled():
            value.grad_off = self._values.here.grad_off or _UNKNOWN_SWITCH
        if value.live:
            value.bypass = self._direct.inspect(op.caller, known)
        if tracked:
            self._values.made_nodes(value, op.first_node, next_node_number())
            value.is_view = len(parents) == 1 and view_base(output) is not None
            if value.generations:
                value.handed_at = self._handed_at(op, value)
            if op.name in kinds.SUMS:
                self._measure_terms(op)
        _follow_gradient(value)
        if value.gradient_of and not tracked:
            self._values.recent.append(value)
        if op.readings is not None:
            value.operand_readings = op.readings
            if self._measures(op):
                (value.reading,) = self._meter.sizes((output,))
        return value

    def _measure_terms(self, op: TracedOp) -> None:
        for tensor, term in zip(op.operands.tensors, op.sources):
            if term is not None and term.scalar and term.tracked and term.reading is None:
                (term.reading,) = self._meter.sizes((tensor,))

    def _handed_at(self, op: TracedOp, value: Value) -> Site | None:
        """The user's outermost line that holds an earlier step's tensor in a variable, and passes it to this op."""
        if value.site not in self._handed_at_by_site:
            old = [
                tensor
                for tensor, source in zip(op.operands.tensors, op.sources)
                if source and source.epoch < value.epoch and source.tracked and not source.leaf
            ]
            if not old:
                return None
            frames = frames_from(op.caller)[::-1]
            holder = next((frame for frame in frames if holds_any(frame, old)), None)
            self._handed_at_by_site[value.site] = holder and site_of(holder)
        return self._handed_at_by_site[value.site]

    def _record_leaf(self, op: TracedOp, tensor: Tensor) -> None:
        site, stack = nearest_user_site(op.caller), stack_from(op.caller)
        value = self._values.new_leaf(tensor, op.name, site, op.parents, stack)
        value.foreign = "data" if op.operands.foreign else None

    def _measures(self, op: TracedOp) -> bool:
        """Whether to measure this op. One that cannot make a NaN is measured only early in a thorough pass."""
        return op.name not in kinds.TAME or (
            self._schedule.thorough and self._values.made < _MOST_THOROUGH_OPS
        )

    def record_write(self, op: TracedOp, target: Tensor) -> None:
        """Assign a new value to the tensor that an op changed in place, and to the base of which it is a view."""
        target = unbatched(target)
        owner, before = self._values.storage_leaf(target), self._values.known(target)
        if op.name == "zero_" and before is not None and before.gradient_of is not None:
            site = nearest_user_site(op.caller)
            before.gradient_of.events.add("grad cleared", self._run.backward_passes, site, detail=True)
        if op.name in kinds.OVERWRITES or owner is not None:
            op.sources = op.sources[1:]
        if owner is not None and owner.leaf is not None and op.name != "detach_":
            self._record_leaf_write(op, target, owner.leaf)
            return
        base = view_base(target)
        if base is not None:
            op.sources = [*op.sources, self._values.known(base)]
        if target.requires_grad and (op.name == "data=" or not torch.is_grad_enabled()):
            self._record_unseen_write(op, target, before)
            return
        value = self.describe(op, target, target.requires_grad)
        for tensor in (target,) if base is None else (target, base):
            if value is None:
                self._values.forget(tensor)
            else:
                self._values.assign(tensor, value)

    def record_gather(self, op: TracedOp, receivers: list[Tensor]) -> None:
        """Record that a collective filled the receivers from its last operand, without autograd's knowledge."""
        value = self.describe(replace(op, sources=op.sources[-1:], readings=None), receivers[0], False)
        for tensor in receivers:
            if value and not tensor.requires_grad:
                self._values.assign(tensor, value)

    def _record_leaf_write(self, op: TracedOp, target: Tensor, leaf: LeafFacts) -> None:
        """Record a write to a leaf's memory, such as a load, an update by hand or a copy of other values."""
        if op.name in kinds.OVERWRITES:
            leaf.events.add("replaced", self._run.backward_passes)
        if op.caller.f_code.co_name == STATE_LOADER:
            leaf.events.add("loaded")
        elif op.name in ("data=", "set_"):
            leaf.events.add("rebound", site=nearest_user_site(op.caller))
        written = self.describe(replace(op, readings=None), target, False)
        if written is None:
            return
        if written.gradient_of is leaf:
            leaf.events.add("stepped in place", written.epoch, written.site)
        if (written.live or written.foreign == "data") and not written.gradient_of:
            written.stack = written.stack or stack_from(op.caller)
            self._values.overwrite(leaf, written)

    def _record_unseen_write(self, op: TracedOp, target: Tensor, before: Value | None) -> None:
        """Record a write that autograd does not see, after which the tensor's history no longer fits its values."""
        others = [source for source in op.sources if source is not before]
        written = self.describe(replace(op, sources=others, readings=None), target, False)
        if before is not None and written is not None:
            self._values.assign(target, self._values.new("unseen", written.site, (before, written), True))


def _follow_gradient(value: Value) -> None:
    """Mark a value that is computed from a `.grad`, and notice the update `leaf - step * leaf.grad`."""
    for parent in value.parents:
        if parent.gradient_of is not None:
            value.gradient_of = parent.gradient_of
            break
    leaf = value.gradient_of
    if leaf is not None and value.op in kinds.ADDS:
        others = [other for other in value.parents if not other.gradient_of]
        if any(each.leaf is leaf for other in others for each in (other, *other.parents)):
            leaf.events.add("stepped out of place", value.epoch, value.site)
            value.gradient_of = None
