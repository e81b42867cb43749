"""Follows values into and out of rules, and hands each call to the parts that check it."""

import dataclasses
import sys
from collections.abc import Callable
from types import FrameType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy

from torchrules._events import Mode
from torchrules._structures.dtypes import is_inexact
from torchrules._torch import functorch
from torchrules._torch.autograd_graph import in_backward, next_node_number
from torchrules._torch.checkpoints import is_reentrant
from torchrules._torch.eager import shares_storage, version
from torchrules._torch.frames import never_compile
from torchrules._torch.patch_points import hands_on_copies
from torchrules._torch.probes import (
    active_transforms,
    is_recording_program,
    memory_of,
    transform_levels,
    unbatched,
)
from torchrules.diagnostics._record.facts import GradSwitch, InputSample, RuleCall, Value
from torchrules.diagnostics._record.inventory import Inventory
from torchrules.diagnostics._record.measuring import layout_of, sample_of
from torchrules.diagnostics._record.passes.backward import Backward
from torchrules.diagnostics._record.passes.checkpoints import Checkpoints
from torchrules.diagnostics._record.patches import installer, routine
from torchrules.diagnostics._record.patches.listener import Ending, Listener, around, both
from torchrules.diagnostics._record.patches.routine import replaying
from torchrules.diagnostics._record.rules.backward_runs import BackwardRuns
from torchrules.diagnostics._record.rules.compiling import Compiling
from torchrules.diagnostics._record.rules.taping import Taping
from torchrules.diagnostics._record.rules.verify import Verifier
from torchrules.diagnostics._record.sites import current_stack, is_users, nearest_user_site, site_of
from torchrules.diagnostics._record.tracing.operands import Operands, is_scalar
from torchrules.diagnostics._record.tracing.provenance import Provenance

_MOST_CALLS = 10_000


class RuleCalls(Listener):
    """Hears of Functions from the patches, and of `Rule`s as their observer. Each call is recorded as one op."""

    surrounds = hears_rules = True

    def __init__(
        self,
        inventory: Inventory,
        values: Provenance,
        backward: Backward,
        checkpoints: Checkpoints,
        *,
        verify: bool,
    ) -> None:
        self._run, self._schedule = inventory.run, inventory.schedule
        self._rules, self._meter = inventory.rules, inventory.meter
        self._values, self._backward, self._checkpoints = values, backward, checkpoints
        self._backward_runs = BackwardRuns(inventory, values, backward)
        self.compiling = Compiling(inventory)
        self.taping = Taping(inventory.run, self)
        self.verifier = Verifier() if verify else None
        self._sampled: set[object] = set()
        self._contained = self.contained(lambda action, *args: action(*args))
        backward.on_checked = self._after_checked_pass

    def reconsider(self) -> None:
        """Decide whether the calls of rules are followed from now on, or only counted."""
        is_followed = self._schedule.tracing or self.taping.is_due or self._run.compiled_calls
        wanted = bool(is_followed or self.verifier or self.compiling.exporting)
        if wanted != self.surrounds:
            self.surrounds = self.hears_rules = wanted
            routine.ask_again()
            installer.refresh()

    def _after_checked_pass(self) -> None:
        self._backward_runs.after_checked_pass()
        self.taping.after_pass()
        self.reconsider()
        if self.taping.is_due:
            self._schedule.check_again(self.taping.due_until)

    def counters_for(self, function: type) -> list[routine.Counter] | None:
        return None if self.surrounds or self._backward.running else []

    def function(self, function: type, args: tuple[Any, ...], transformed: bool) -> Ending | None:
        if self.surrounds or transformed or _is_fx_call(args):
            return self._apply(function, args, {}, transformed=transformed)
        return None

    def call(self, rule: type, run: Callable[[], Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        ending = self._contained(self._apply_rule, rule, args, kwargs)
        return around([(self, ending)] if ending else [], run)

    def _apply_rule(self, rule: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Ending | None:
        self.compiling.note_graph_break(rule)
        return self._apply(rule, args, kwargs, transformed=False)

    def _apply(
        self, cls: type, args: tuple[Any, ...], options: dict[str, Any], *, transformed: bool
    ) -> Ending | None:
        """Begin all that follows one `apply`: the sample for `--verify`, its values, and its tape."""
        sampled = self.verifier.apply(self._rules.of(cls), cls, args, options) if self.verifier else None
        args = (*args, *options.values())
        taped = self._checkpoints.follow_call() if is_reentrant(cls) else None
        is_outermost = not (self._values.here.applying or transformed or self.compiling.exporting)
        ending = both(sampled, self._follow_apply(cls, args, transformed))
        if taped is None and is_outermost and (self.taping.is_due or self._schedule.tracing):
            taped = self.taping.apply(self._rules.of(cls), cls, args)
        return both(ending, taped)

    def _follow_apply(self, cls: type, args: tuple[Any, ...], transformed: bool) -> Ending | None:
        """Record one `apply` as a single op, if it is traced, and keep the ops inside it out of the record."""
        if replaying.depth:
            return None
        if self.compiling.exporting or _is_fx_call(args):
            self.compiling.note_dropped(self._rules.of(cls), nearest_user_site(sys._getframe(1)))
            return None
        if transformed:
            self._note_nested_jvp(cls, args)
        here = self._values.here
        traced = (
            self._schedule.tracing and not here.applying and not in_backward() and not is_recording_program()
        )
        call = self._describe_call(cls, args) if traced else None
        samples = self._sample_inputs(call, args) if call and not call.rule.is_rule else []
        outer, first_node = here.call, next_node_number()
        # The doctor says what was captured for the outermost Function only.
        here.call = call if call and not call.rule.is_rule else None
        here.applying += 1

        def finish(result: Any, error: BaseException | None) -> None:
            here.applying -= 1
            here.call = outer
            if call is not None and error is None:
                for tensor, count, before in samples:
                    if version(tensor) == count and (after := sample_of(tensor)) is not None:
                        sampled = InputSample(layout_of(tensor), before, self._meter.distance(before, after))
                        self._values.note_write(call.rule.name, tensor, sys._getframe(), sampled)
                self._describe_outputs(call, cls, args, result, first_node)

        return finish

    def _sample_inputs(self, call: RuleCall, args: tuple[Any, ...]) -> list[tuple[Tensor, int, Tensor]]:
        """Sample the computed inputs, once for each line and op that made them, to see a kernel write to one."""
        samples = []
        for arg, value in zip(args, call.inputs):
            key = call.rule, call.site, value and value.op
            if value and value.tracked and not value.leaf and key not in self._sampled:
                self._sampled.add(key)
                if (sample := sample_of(arg)) is not None:
                    samples.append((arg, version(arg), sample))
        return samples

    def _describe_call(self, cls: type, args: tuple[Any, ...]) -> RuleCall:
        """Record a traced call's inputs, before `forward` runs."""
        values = self._values
        grad_off = None if torch.is_grad_enabled() else values.here.grad_off or GradSwitch(None, "no_grad")
        inputs = [values.of(arg) if isinstance(arg, Tensor) else None for arg in args]
        call = RuleCall(self._rules.of(cls), current_stack(), inputs, grad_off)
        call.in_training = values.here.module is not None and values.here.module.called_in_training
        call.under_autocast = any(
            torch.is_autocast_enabled(each.device.type)
            for each in Operands(args).tensors[:1]
            if not each.is_meta
        )
        call.dtypes = [arg.dtype if isinstance(arg, Tensor) else None for arg in args]
        nested = Operands([_fields(arg) for arg in args if not isinstance(arg, Tensor)]).tensors
        call.hidden = [value for tensor in nested if (value := values.of(tensor))]
        if len(self._backward.calls) < _MOST_CALLS:
            self._backward.calls.append(call)
        call.rule.calls[call.site] = call
        return call

    def _describe_outputs(
        self, call: RuleCall, cls: type, args: tuple[Any, ...], result: Any, first_node: int
    ) -> None:
        """Assign values to a traced call's outputs."""
        values, site = self._values, call.site
        parents = [*filter(None, call.inputs), *call.hidden, *call.captured]
        outputs = [unbatched(output) for output in Operands((result,)).tensors]
        if call.rule.is_rule and not all(isinstance(arg, Tensor | float | int | None) for arg in args):
            # A structure's tensors are found through the graph.
            parents += [
                parent for output in outputs if (value := values.of(output)) for parent in value.parents
            ]
        unknown = any(isinstance(arg, Tensor) and not value for arg, value in zip(args, call.inputs))
        given = [memory_of(arg) for arg in args if isinstance(arg, Tensor)]
        call.passes_through = all(
            memory is not None and memory in given for memory in map(memory_of, outputs)
        )
        if call.rule.whose == "torch" and self._pass_through(cls, args, outputs):
            return
        made: dict[tuple[bool, bool], Value] = {}
        for output in outputs:
            tracked = output.requires_grad and output.grad_fn is not None
            floating = is_inexact(output)
            value = made.get((tracked, floating))
            if value is None:
                value = made[tracked, floating] = values.new(call.rule.name, site, tuple(parents), tracked)
                value.call, value.stack, value.grad_off = call, call.stack, call.grad_off
                value.floating, value.scalar = floating, is_scalar(output)
                value.foreign = "data" if unknown else Operands(args).foreign
                call.outputs.append(value)
                if tracked and sum(each.tracked for each in made.values()) == 1:
                    values.made_nodes(value, first_node, next_node_number())
                    readings = self._meter.sizes([output, *(arg for arg in args if isinstance(arg, Tensor))])
                    value.reading, value.operand_readings = readings[0], tuple(readings[1:])
            values.assign(output, value)
            for name, kept in getattr(output.grad_fn, "__dict__", {}).items():
                if any(each is output for each in Operands((kept,)).tensors):
                    call.rule.events.add("output on ctx", detail=name)

    def _pass_through(self, cls: type, args: tuple[Any, ...], outputs: list[Tensor]) -> bool:
        """If a Function of torch's only passes tensors through, give each output its input's value, and say so."""
        inputs = [arg for arg in args if isinstance(arg, Tensor)]
        if not 1 < len(inputs) == len(outputs) or any(each.is_leaf and each.requires_grad for each in inputs):
            return False
        if not (hands_on_copies(cls) or all(map(shares_storage, inputs, outputs))):
            return False
        for source, output in zip(inputs, outputs):
            if value := self._values.of(source):
                self._values.assign(output, value)
        return True

    def derivative(self, function: type, mode: Mode, node: Any, given: tuple[Any, ...]) -> Ending | None:
        if mode == "jvp" and functorch.depth() and Operands((node.saved_tensors, vars(node))).tensors:
            self._rules.of(function).events.add("jvp holds tensors")
        if mode != "vjp" or not (self._backward.running or self.verifier or torch.is_grad_enabled()):
            return None
        sampled = self.verifier.derivative(self._rules.of(function), node, given) if self.verifier else None
        return both(sampled, self._backward_runs.watch(function, node, given))

    def _note_nested_jvp(self, cls: type, args: tuple[Any, ...]) -> None:
        forward = {level for level, kind in active_transforms().items() if kind == "Jvp"}
        if len(forward) > 1:
            levels = {level for arg in args if isinstance(arg, Tensor) for level in transform_levels(arg)}
            rule = self._rules.of(cls)
            if len(levels & forward) > 1 and not rule.events["nested jvp"]:
                rule.events.add("nested jvp", detail=current_stack())

    def forward_fetched(self, owner: type, caller: FrameType) -> None:
        if is_users(caller) and not self._values.here.applying and not in_backward():
            rule, site = self._rules.of(owner), site_of(caller)
            if site not in rule.fetched and torch.is_grad_enabled() and not replaying.depth:
                rule.fetched.append(site)

    def compiled(self) -> None:
        self._run.compiled_calls += 1
        self.reconsider()
        installer.resume_after_step()

    def exported(self) -> Ending:
        self.compiling.exporting.append(nearest_user_site(sys._getframe()))
        self.reconsider()

        def finish(result: Any, error: BaseException | None) -> None:
            self.compiling.exporting.pop()
            self._schedule.symptom(("export", self._run.backward_passes))

        return finish

    def traced(self, rule: type) -> None:
        self._contained(self.compiling.rule_traced, rule)


def _is_fx_call(args: tuple[Any, ...]) -> bool:
    """Whether `torch.fx` is tracing this call."""
    return any(isinstance(arg, Proxy) for arg in args)


def _fields(arg: Any) -> Any:
    """The fields of a dataclass or namespace, which hides tensors as a dict does. Anything else stays as it is."""
    if dataclasses.is_dataclass(type(arg)):
        return [getattr(arg, field.name, None) for field in dataclasses.fields(arg)]
    return vars(arg) if isinstance(arg, SimpleNamespace) else arg


never_compile(RuleCalls.call)
