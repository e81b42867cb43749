"""Hears every op and module call of a traced pass, and hands each to the part that follows its kind."""

import os
import sys
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from torchrules._torch.autograd_graph import custom_op_name, in_backward, next_node_number
from torchrules._torch.eager import in_dual_level, view_base
from torchrules._torch.patch_points import CLIPPING_FILE
from torchrules._torch.probes import is_recording_program, unbatched
from torchrules.diagnostics._record import op_kinds as kinds
from torchrules.diagnostics._record.inventory import Inventory
from torchrules.diagnostics._record.inventory.steps import has_several_ranks
from torchrules.diagnostics._record.patches import installer, routine
from torchrules.diagnostics._record.patches.listener import Ending, Finish, Listener
from torchrules.diagnostics._record.patches.routine import replaying
from torchrules.diagnostics._record.sites import (
    KnownCaller,
    describe_switch,
    first_frame_from,
    is_inside_apply,
    is_users,
    nearest_user_site,
    site_of,
    stack_from,
)
from torchrules.diagnostics._record.tracing.direct_calls import DirectCalls
from torchrules.diagnostics._record.tracing.leaf_ops import LeafOps
from torchrules.diagnostics._record.tracing.operands import Operands, TracedOp, target_of, written_by
from torchrules.diagnostics._record.tracing.provenance import Provenance
from torchrules.diagnostics._record.tracing.results import Results

#: Past this many ops without a backward pass, tracing stops until the next one.
MOST_OPS = 100_000
_TOO_MANY_OPS = (
    f"the ops after the first {MOST_OPS:,} between two backward passes; "
    "a smaller input, or `with torchrules.doctor():` around the part that matters, would show them"
)
_OPTIMIZERS = os.path.dirname(torch.optim.__file__)


class Tracer(Listener):
    tracing = True

    def __init__(self, inventory: Inventory) -> None:
        self._run, self._schedule, self._journal = inventory.run, inventory.schedule, inventory.journal
        self._leaves, self._modules = inventory.leaves, inventory.modules
        self.values = Provenance(inventory.run, inventory.leaves)
        self._direct = DirectCalls(inventory.rules, inventory.modules)
        self._leaf_ops = LeafOps(inventory, self.values)
        self._results = Results(inventory, self.values, self._direct)

    def op(
        self, name: str, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], caller: FrameType
    ) -> Finish | None:
        if self.values.made > MOST_OPS:
            self._run.could_not_see(_TOO_MANY_OPS)
            self.values.made = 0
            self._schedule.give_up()
            return None
        code = caller.f_code
        if code.co_filename.startswith(_OPTIMIZERS) or _is_out_of_view():
            return None
        # `Module.to` does this to each parameter that it has no need to convert.
        if name == "data=" and len(args) > 1 and args[0] is args[1]:
            return None
        here = self.values.here
        if code.co_filename == CLIPPING_FILE:
            written = written_by(name, args, target_of(name, args, kwargs))
            return self._journal.clipping_op(args[0] if name == "grad" else None, written, caller)
        if name in self._leaf_ops.handlers:
            return None if here.applying else self._leaf_ops.handlers[name](args, caller)
        if name in kinds.PRINTS:
            if value := self.values.known(args[0]):
                value.used = True
            return None
        operands = Operands((*kinds.whose_values_matter(name, args), *kwargs.values()))
        target = target_of(name, args, kwargs)
        written = written_by(name, args, target)
        if here.applying:
            self._note_captured(operands.tensors, caller)
            return (lambda _: self._note_writes(name, written, caller)) if written else None
        if here.module is not None and name in kinds.DECISIONS:
            here.module.events.add("decision")
        op = TracedOp(name, operands, list(map(self.values.of, operands.tensors)), caller, next_node_number())
        if name == "all_reduce" and op.parents and (leaf := op.parents[0].gradient_of):
            leaf.events.add("grad reduced", site=nearest_user_site(caller))
        if name in kinds.ESCAPES:
            self.values.escapes.add(name, op.sources[0] if op.sources else None, caller)
            return None
        op.readings = self._results.measure_operands(op)
        op.in_place = bool(written)
        gradients = {
            source.gradient_of: tensor
            for tensor in written
            if (source := self.values.known(tensor)) and source.gradient_of
        }
        if len(gradients) == 1 and name == "copy_" and op.parents and (giver := op.parents[-1].gradient_of):
            self._journal.note_source(giver, *gradients)
        rewritten = self._journal.writing_op(name, gradients, caller) if gradients else None

        def finish(result: Any) -> None:
            while here.after_op:
                here.after_op.pop()()
            if in_dual_level():
                self._check_tangent(func, op, result)
            if written:
                self._note_writes(name, written, caller)
            elif name == "data":
                self.values.note_data(result)
            if rewritten:
                rewritten(result)
            if name in kinds.GATHERS and len(operands.tensors) > 1:
                self._results.record_gather(op, operands.tensors[:-1])
            elif target is None:
                self._results.record(op, result)
            else:
                self._results.record_write(op, target)

        return finish

    def module(self, module: nn.Module, args: tuple[Any, ...], fused: bool) -> Ending | None:
        if _is_out_of_view():
            return None
        if fused:
            return self._fused_module(module, args)
        if not self.tracing:
            return None
        installer.resume_after_step()
        here, caller = self.values.here, first_frame_from(sys._getframe(2))
        outer, known = here.module, here.caller
        site = nearest_user_site(caller, known)
        if not here.applying:
            here.caller = KnownCaller(caller, site, self._direct.inspect(caller, known))
        here.module = self._modules.called(module, site)
        if outer is None and has_several_ranks():
            here.module.call_stack = stack_from(caller)

        def finish(result: Any, error: BaseException | None) -> None:
            here.module, here.caller = outer, known

        return finish

    def wrapped(self, source: Any, tensor: Tensor) -> None:
        if isinstance(tensor, Tensor) and not _is_out_of_view():
            self._leaf_ops.wrapped(source, tensor, traced=self.tracing and not self.values.here.applying)

    def swapping(self, first: Tensor, second: Tensor) -> Ending:
        leaves = [(tensor, self._leaves.forget(tensor)) for tensor in (first, second)]
        for tensor in (first, second):
            self.values.forget(tensor)

        def finish(result: Any, error: BaseException | None) -> None:
            for tensor, leaf in leaves:
                if leaf is not None:
                    self._leaves.remember(tensor, leaf)

        return finish

    def grad_mode_off(self, caller: FrameType, inference: bool) -> None:
        if torch.is_grad_enabled():
            switch = describe_switch(caller, inference=inference, in_libraries=self.tracing)
            self.values.here.grad_off = switch

    def parameters_listed(self, caller: FrameType | None) -> None:
        if caller is None or not is_users(caller):
            return
        site = site_of(caller)
        if not (site in self._schedule.seen or _is_out_of_view() or is_inside_apply(caller)):
            self._schedule.new_phase(site)

    def replicating(self, wrapper: nn.Module) -> Ending:
        def finish(result: Any, error: BaseException | None) -> None:
            if error is None:  # The script may drop the wrapper before it is ever called.
                self._modules.of(wrapper)
                self._modules.survey()

        return finish

    def forward_mode(self) -> None:
        self._run.differentiated_otherwise = True
        if not (self.tracing or is_recording_program() or is_inside_apply(sys._getframe())):
            self._schedule.symptom(("forward mode", nearest_user_site(sys._getframe())))

    def _fused_module(self, module: nn.Module, args: tuple[Any, ...]) -> Ending | None:
        """Record a module that may take torch's fused path as one op, and note the rules that the path skips."""
        if installer.ops_are_paused():
            return None
        rules = {each: each.mention.rule for each in self._modules.of(module).family() if each.mention}
        routine.settle()
        runs = {holder: rule.counts.forward for holder, rule in rules.items()}
        traced = self.tracing and not self.values.here.applying
        operands = Operands((*args, *module.parameters()) if traced else ())
        sources, first_node = list(map(self.values.of, operands.tensors)), next_node_number()

        def finish(result: Any, error: BaseException | None) -> None:
            if error is not None:
                return
            routine.settle()
            for holder, rule in rules.items():
                if rule.counts.forward == runs[holder]:
                    holder.events.add("fused", site=nearest_user_site(sys._getframe()))
            if traced:
                name = type(module).__name__
                self._results.record(TracedOp(name, operands, sources, sys._getframe(), first_node), result)

        return finish

    def _note_writes(self, name: str, written: list[Tensor], caller: FrameType) -> None:
        for tensor in written:
            self.values.note_write(name, tensor, caller)

    def _note_captured(self, tensors: list[Tensor], caller: FrameType) -> None:
        """Note the tensors with a graph that a Function's `forward` uses without being given them."""
        call = self.values.here.call
        if call is None:
            return
        for tensor in tensors:
            # A view made in `forward` also says that it requires grad.
            if tensor.requires_grad and (tensor.grad_fn is not None or view_base(tensor) is None):
                value = self.values.known(tensor) or (self.values.of(tensor) if tensor.is_leaf else None)
                if value and value not in (*call.captured, *call.inputs, *call.hidden):
                    call.captured[value] = nearest_user_site(caller)

    def _check_tangent(self, func: Any, op: TracedOp, result: Any) -> None:
        """Note a custom op that took a tangent and gave none."""
        name = custom_op_name(func)
        if name is None or name in self._run.lost_tangents:
            return
        outputs = [output for output in Operands((result,)).tensors if output.is_floating_point()]
        if outputs and any(map(_has_tangent, op.operands.tensors)) and not any(map(_has_tangent, outputs)):
            self._run.lost_tangents[name] = stack_from(op.caller)


def _is_out_of_view() -> bool:
    """Whether what runs now is no part of the script's forward pass: a replay, a backward, or a program's tracing."""
    return bool(replaying.depth or in_backward() or is_recording_program())


def _has_tangent(tensor: Tensor) -> bool:
    return torch.autograd.forward_ad.unpack_dual(unbatched(tensor)).tangent is not None
