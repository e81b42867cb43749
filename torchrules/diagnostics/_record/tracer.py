"""Follows values through ops, one `Value` for each."""

import os
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from torchrules._torch.autograd_graph import custom_op_name, in_backward, next_node_number
from torchrules._torch.eager import in_dual_level, view_base
from torchrules._torch.probes import is_recording_program, unbatched
from torchrules.diagnostics._record import op_kinds as kinds
from torchrules.diagnostics._record.counting import replaying
from torchrules.diagnostics._record.direct_calls import DirectCalls
from torchrules.diagnostics._record.facts import Clearing, Foreign, GradSwitch, Reading, Run, Site, Value
from torchrules.diagnostics._record.leaf_ops import Finish, LeafOps
from torchrules.diagnostics._record.leaves import Leaves
from torchrules.diagnostics._record.measuring import Meter
from torchrules.diagnostics._record.operands import Operands
from torchrules.diagnostics._record.provenance import Provenance
from torchrules.diagnostics._record.schedule import Schedule
from torchrules.diagnostics._record.sites import (
    nearest_user_site,
    site_of,
    stack_from,
    user_frame,
    whose_file,
)

_OPTIMIZERS = os.path.dirname(torch.optim.__file__)
_UNKNOWN_SWITCH = GradSwitch(None, "no_grad")
_MOST_ESCAPES = 4096
_MOST_THOROUGH_OPS = 50


class Tracer:
    def __init__(
        self,
        run: Run,
        leaves: Leaves,
        values: Provenance,
        meter: Meter,
        direct: DirectCalls,
        schedule: Schedule,
    ) -> None:
        self._schedule = schedule
        self._run = run
        self._values = values
        self._meter = meter
        self._direct = direct
        self._escapes: list[Value] = []
        self._earlier_escapes: dict[Site | None, Value] = {}
        self.leaf_ops = LeafOps(run, leaves, values)

    def op(
        self, name: str, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], caller: FrameType
    ) -> Finish | None:
        if caller.f_code.co_filename.startswith(_OPTIMIZERS):
            return None
        if replaying.depth or in_backward() or is_recording_program():
            return None
        here = self._values.here
        if name in self.leaf_ops.handlers:
            return None if here.applying else self.leaf_ops.handlers[name](args, caller)
        arguments = (
            args[1:]
            if name in kinds.SHAPED_LIKE_FIRST
            else args[:1]
            if name in kinds.SHAPED_LIKE_OTHERS
            else args
        )
        operands = Operands((*arguments, *kwargs.values()) if kwargs else arguments)
        if here.applying:
            self._note_captured(operands.tensors, caller)
            return None
        if here.module is not None and name in kinds.DECISIONS:
            here.module.branches = True
        sources = [self._values.of(tensor) for tensor in operands.tensors]
        if name in kinds.ESCAPES:
            self._escape(name, sources, caller)
            return None
        in_place = (
            name in kinds.IN_PLACE_OPERATORS or name[-1] == "=" or (name[-1] == "_" and name[-2] != "_")
        )
        target = kwargs.get("out", args[0] if args and (in_place or kwargs.get("inplace")) else None)
        first_node = next_node_number()
        # Operands are measured first, since the op may overwrite them.
        readings = self._measure_operands(name, operands.tensors, sources)

        def finish(result: Any) -> None:
            if in_dual_level():
                self._check_tangent(func, operands.tensors, result, caller)
            if isinstance(target, Tensor):
                self._write(name, target, operands, sources, caller, first_node, readings)
            else:
                self.record(name, operands, sources, result, caller, first_node, readings)

        return finish

    def record(
        self,
        name: str,
        operands: Operands,
        sources: list[Value | None],
        result: Any,
        caller: FrameType,
        first_node: int,
        readings: tuple[Reading, ...] | None = None,
    ) -> None:
        outputs = [result] if isinstance(result, Tensor) else Operands((result,)).tensors
        made: dict[bool, Value] = {}
        for output in outputs:
            if any(output is operand for operand in operands.tensors):
                continue
            inner = unbatched(output)
            if inner.requires_grad and inner.is_leaf and view_base(inner) is None:
                parents = tuple(source for source in sources if source is not None)
                value = self._values.new_leaf(
                    inner, name, nearest_user_site(caller), parents, stack_from(caller)
                )
                value.foreign = "data" if operands.foreign else None
                continue
            tracked = inner.requires_grad and torch.is_grad_enabled()
            if tracked not in made:
                described = self._describe(
                    name, operands, sources, inner, tracked, caller, first_node, readings
                )
                if described is None:
                    continue
                made[tracked] = described
            self._values.assign(inner, made[tracked])
            if name in kinds.ALIASES:
                self._values.share(inner, operands.tensors[0])

    def _describe(
        self,
        name: str,
        operands: Operands,
        sources: list[Value | None],
        output: Tensor,
        tracked: bool,
        caller: FrameType,
        first_node: int,
        readings: tuple[Reading, ...] | None,
    ) -> Value | None:
        parents = tuple([source for source in sources if source is not None])
        foreign: Foreign = None
        if self._escapes or self._earlier_escapes:
            foreign = "data" if len(parents) < len(sources) else operands.foreign
        if not (parents or tracked or foreign or name in kinds.RISKY):
            return None
        frame = user_frame(caller)
        value = self._values.new(name, site_of(frame) if frame else None, parents, tracked)
        value.foreign = foreign
        value.scalar = not output.is_nested and output.numel() == 1
        value.floating = output.is_floating_point() or output.is_complex()
        loses_history = not tracked and any(parent.tracked for parent in parents)
        if loses_history or foreign:
            value.stack = stack_from(caller)
        if loses_history and not torch.is_grad_enabled():
            value.grad_off = self._values.here.grad_off or _UNKNOWN_SWITCH
        if value.live:
            value.bypass = self._direct.inspect(caller, frame)
        if tracked:
            self._values.made_nodes(value, first_node, next_node_number())
        self._follow_gradient(value)
        if readings is not None:
            value.operand_readings = readings
            if name not in kinds.TAME or self._is_thorough():
                (value.reading,) = self._meter.sizes((output,))
        return value

    def _is_thorough(self) -> bool:
        """Whether to measure every op, and not only those that can make a NaN from ordinary numbers."""
        return self._schedule.thorough and self._values.made < _MOST_THOROUGH_OPS

    def _measure_operands(
        self, name: str, tensors: list[Tensor], sources: list[Value | None]
    ) -> tuple[Reading, ...] | None:
        """`None` for an op that is not worth measuring at all."""
        tracked = torch.is_grad_enabled() and any(source is not None and source.tracked for source in sources)
        if not tracked and name not in kinds.RISKY:
            return None
        only_data = name in kinds.TAME and not self._is_thorough()
        readings, unmeasured = [], []
        for tensor, source in zip(tensors, sources):
            if source is not None and source.reading is not None:
                readings.append(source.reading)
            elif not (only_data and source is not None and source.tracked):
                unmeasured.append(tensor)
        return (*readings, *self._meter.sizes(unmeasured)) if unmeasured else tuple(readings)

    def _write(
        self,
        name: str,
        target: Tensor,
        operands: Operands,
        sources: list[Value | None],
        caller: FrameType,
        first_node: int,
        readings: tuple[Reading, ...] | None,
    ) -> None:
        target = unbatched(target)
        leaf = self._values.storage_leaf(target)
        before = self._values.known(target)
        if name == "zero_" and before is not None and before.gradient_of is not None:
            before.gradient_of.cleared = Clearing(nearest_user_site(caller), self._run.backward_passes, True)
        if name in kinds.OVERWRITES or leaf is not None:
            sources = sources[1:]
        if leaf is not None and leaf.leaf is not None and name != "detach_":
            leaf.leaf.loaded |= (
                name in ("copy_", "data=") and whose_file(caller.f_code.co_filename) == "torch"
            )
            written = self._describe(name, operands, sources, target, False, caller, first_node, None)
            if written is not None and written.gradient_of is leaf.leaf:
                cleared = leaf.leaf.cleared
                if cleared is not None and cleared.after_pass == self._run.backward_passes:
                    leaf.leaf.empty_update = written.site
            if (
                written is not None
                and (written.live or written.foreign == "data")
                and not written.gradient_of
            ):
                written.stack = written.stack or stack_from(caller)
                self._values.overwrite(leaf, written)
            return
        base = view_base(target)
        if base is not None:
            sources = [*sources, self._values.known(base)]
        tracked = target.requires_grad and name != "data="
        if (tracked and not torch.is_grad_enabled()) or (name == "data=" and target.requires_grad):
            self._write_behind_autograd(name, target, before, operands, sources, caller)
            return
        value = self._describe(name, operands, sources, target, tracked, caller, first_node, readings)
        for tensor in (target, base):
            if tensor is not None and value is not None:
                self._values.assign(tensor, value)
            elif tensor is not None:
                self._values.forget(tensor)

    def _write_behind_autograd(
        self,
        name: str,
        target: Tensor,
        before: Value | None,
        operands: Operands,
        sources: list[Value | None],
        caller: FrameType,
    ) -> None:
        """The tensor keeps its history, which knows nothing of its new values."""
        others = [source for source in sources if source is not before]
        written = self._describe(name, operands, others, target, False, caller, 0, None)
        if before is not None and written is not None:
            self._values.assign(target, self._values.new("unseen", written.site, (before, written), True))

    def _follow_gradient(self, value: Value) -> None:
        """Notice `leaf - step * leaf.grad`."""
        for parent in value.parents:
            leaf = parent.gradient_of
            if leaf is not None:
                value.gradient_of = leaf
                if value.op in kinds.SUMS:
                    others = [
                        each
                        for other in value.parents
                        if not other.gradient_of
                        for each in (other, *other.parents)
                    ]
                    if any(other.leaf is leaf for other in others):
                        leaf.update, value.gradient_of = value.site, None
                return

    def _escape(self, name: str, sources: list[Value | None], caller: FrameType) -> None:
        source = sources[0] if sources else None
        if source is not None and source.live and len(self._escapes) < _MOST_ESCAPES:
            value = self._values.new(name, nearest_user_site(caller), (source,), False)
            value.stack, value.scalar = stack_from(caller), source.scalar
            self._escapes.append(value)

    def take_escapes(self) -> list[Value]:
        """Those since the last pass, and the latest at each other line."""
        recent, self._escapes = self._escapes, []
        for escape in recent:
            self._earlier_escapes[escape.site] = escape
        return list(dict.fromkeys([*self._earlier_escapes.values(), *recent]))

    def clear(self) -> None:
        self._escapes, self._earlier_escapes = [], {}

    def _note_captured(self, tensors: list[Tensor], caller: FrameType) -> None:
        call = self._values.here.call
        if call is None:
            return
        for tensor in tensors:
            # A view made in `forward` also says that it requires grad.
            if tensor.requires_grad and (tensor.grad_fn is not None or view_base(tensor) is None):
                value = self._values.known(tensor) or (self._values.of(tensor) if tensor.is_leaf else None)
                if (
                    value
                    and value not in call.captured
                    and value not in call.inputs
                    and value not in call.hidden
                ):
                    call.captured[value] = nearest_user_site(caller)

    def _check_tangent(self, func: Any, operands: list[Tensor], result: Any, caller: FrameType) -> None:
        name = custom_op_name(func)
        if name is None or name in self._run.lost_tangents:
            return
        outputs = [output for output in Operands((result,)).tensors if output.is_floating_point()]
        if outputs and any(map(_has_tangent, operands)) and not any(map(_has_tangent, outputs)):
            self._run.lost_tangents[name] = stack_from(caller)


def _has_tangent(tensor: Tensor) -> bool:
    return torch.autograd.forward_ad.unpack_dual(unbatched(tensor)).tangent is not None
