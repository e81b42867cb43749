"""Listens to torch and to rules, and hands each event to the part that records it."""

import sys
from collections.abc import Callable, Iterable, Sequence
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor, nn

from torchrules import _events
from torchrules._events import Mode
from torchrules._torch import dynamo_taps
from torchrules._torch.autograd_graph import in_backward, next_node_number
from torchrules._torch.probes import is_recording_program, layers, unobserved
from torchrules._torch.tap_points import GRAD_MODE_DECORATOR
from torchrules.diagnostics._record import switchboard
from torchrules.diagnostics._record.backward import Backward
from torchrules.diagnostics._record.counting import RunCounter, replaying
from torchrules.diagnostics._record.direct_calls import DirectCalls
from torchrules.diagnostics._record.facts import GradSwitch, Run
from torchrules.diagnostics._record.leaves import Leaves
from torchrules.diagnostics._record.listener import Ending, Listener, TracedStack
from torchrules.diagnostics._record.measuring import Meter
from torchrules.diagnostics._record.modules import Modules
from torchrules.diagnostics._record.naming import named_objects
from torchrules.diagnostics._record.optimizers import Optimizers
from torchrules.diagnostics._record.passes import PassCheck
from torchrules.diagnostics._record.provenance import Provenance
from torchrules.diagnostics._record.replay import Replay
from torchrules.diagnostics._record.rule_book import RuleBook
from torchrules.diagnostics._record.rule_calls import RuleCalls
from torchrules.diagnostics._record.schedule import Schedule
from torchrules.diagnostics._record.sites import (
    code_of,
    current_stack,
    frames_from,
    nearest_user_site,
    site_of,
    user_frame,
    variables_of,
    whose_file,
)
from torchrules.diagnostics._record.tracer import Operands, Tracer

#: Past this many ops without a backward pass, tracing stops until the next one.
MOST_OPS = 100_000
_GRAD_MODE_FILE = torch.autograd.grad_mode.__file__
_MOST_SURVEYS = 12


class Recorder(Listener):
    follows_training = counts_passes = True

    def __init__(
        self,
        counter: RunCounter,
        *,
        verify: bool,
        trace_all: bool,
        on_pass: Callable[[], None],
        on_failure: Callable[[Exception], None],
    ) -> None:
        self.run = run = Run()
        self.tracing = True
        self.leaves = Leaves(run)
        self.rules = RuleBook(run, counter)
        self.values = Provenance(self.leaves)
        self.replay = Replay(run) if verify else None
        self._on_pass = on_pass
        self._on_failure = on_failure
        self._schedule = Schedule(trace_all=trace_all, changed=self._switch_tier)
        self._meter = Meter()
        self._modules = Modules(run, self.leaves, self.rules)
        self._direct = DirectCalls(self.rules, self._modules)
        self._optimizers = Optimizers(run, self.leaves, self._schedule)
        self._tracer = Tracer(run, self.leaves, self.values, self._meter, self._direct, self._schedule)
        self._backward = Backward(
            run,
            self._schedule,
            counter,
            self.leaves,
            self._optimizers,
            self.values,
            self._tracer,
            self._meter,
            self._after_traced_pass,
        )
        self._calls = RuleCalls(run, self.rules, self.values, self._meter, self._backward, self._schedule)
        self._observer = _RuleObserver(self)
        self._surveys = 0

    def start(self) -> None:
        _events.subscribe(self._observer)
        switchboard.connect(self)

    def stop(self) -> None:
        self._resume_after_step()
        _events.unsubscribe(self._observer)
        switchboard.disconnect(self)

    def release(self) -> None:
        """Let go of every tensor, weakly held ones too."""
        self._meter.clear()
        self.values.clear()
        self.leaves.clear()
        self._backward.release()

    def failed(self, error: Exception) -> None:
        self._on_failure(error)

    def _switch_tier(self) -> None:
        self.tracing = self._schedule.tracing
        if not self.tracing:
            self.values.clear()
            self._tracer.clear()
            self._meter.clear()
        switchboard.refresh()

    def _after_traced_pass(self, check: PassCheck) -> None:
        unnamed = [(tensor, leaf) for tensor, leaf in check.inputs if leaf.name is None]
        unnamed_parameters = any(leaf.name is None and leaf.is_parameter for leaf in check.record.received)
        if self._surveys < _MOST_SURVEYS and (self._surveys < 2 or self._modules.grown or unnamed_parameters):
            self._surveys += 1
            self.survey(reversed(list(frames_from(sys._getframe()))), unnamed)

    def settle(self, frames: list[FrameType]) -> None:
        """Bring the record up to date before it is read."""
        if self.run.backward_passes or self.run.crash or self.run.passes:
            self.survey(frames)
            watched = self.leaves.watch_values(self._meter, thoroughly=not self.run.cut_short)
            self._meter.read()
            self.leaves.note_changes(watched, self.run.backward_passes + 1)

    def survey(self, frames: Iterable[FrameType], inputs: Sequence[tuple[Tensor, Any]] = ()) -> None:
        """Name things and see how they nest, while they are alive. Frames go from the outermost in."""
        asked = {id(layer): leaf for tensor, leaf in inputs for layer in layers(tensor)}
        for name, thing in named_objects(frames):
            if isinstance(thing, nn.Module):
                self._name_module(name, thing)
            elif isinstance(thing, Tensor):
                leaf = asked.get(id(thing)) or self.leaves.table.get(thing)
                if leaf is not None and leaf.name is None:
                    leaf.name = name
            else:
                facts = self._optimizers.of(thing).facts
                facts.name = facts.name or name
        self._modules.survey()

    def _name_module(self, name: str, root: nn.Module) -> None:
        if self._modules.of(root).name is not None:
            return
        for path, module in root.named_modules(prefix=name):
            facts = self._modules.of(module)
            facts.name = facts.name or dynamo_taps.plain_path(path)
            for attribute, parameter in module.named_parameters(recurse=False):
                leaf = self.leaves.of(parameter)
                leaf.name = leaf.name or f"{facts.name}.{attribute}"

    def op(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], caller: FrameType) -> Any:
        if self.values.made > MOST_OPS:
            self.run.could_not_see(
                f"the ops after the first {MOST_OPS:,} between two backward passes; "
                "a smaller input, or `with torchrules.doctor():` around the part that matters, would show them"
            )
            self.values.made = 0
            self._schedule.give_up()
            return None
        return self._tracer.op(func, args, kwargs, caller)

    def module(self, module: nn.Module, args: tuple[Any, ...], fused: bool) -> Ending | None:
        if replaying.depth or in_backward() or is_recording_program():
            return None
        if fused:
            return self._fused_module(module, args)
        if not self.tracing:
            return None
        self._resume_after_step()
        switchboard.refresh_thread()
        here, caller = self.values.here, next(frames_from(sys._getframe(2)), None)
        outer, frame = here.module, user_frame(caller)
        if not here.applying:
            self._direct.inspect(caller, frame)
        here.module = self._modules.called(module, frame and site_of(frame))

        def finish(result: Any, error: BaseException | None) -> None:
            here.module = outer

        return finish

    def _fused_module(self, module: nn.Module, args: tuple[Any, ...]) -> Ending | None:
        """Its ops are not seen, so the whole module counts as one."""
        if switchboard.ops_are_paused():
            return None
        facts = self._modules.of(module)
        holders = [each for each in facts.family() if each.mention]
        runs = [each.mention.rule.counts.forward for each in holders if each.mention]
        traced = self.tracing and not self.values.here.applying
        operands = Operands((*args, *module.parameters()) if traced else ())
        sources, first_node = [self.values.of(tensor) for tensor in operands.tensors], next_node_number()

        def finish(result: Any, error: BaseException | None) -> None:
            if error is not None:
                return
            for holder, before in zip(holders, runs):
                if holder.mention and holder.mention.rule.counts.forward == before:
                    holder.fused_at = nearest_user_site(sys._getframe())
            if traced:
                self._tracer.record(
                    type(module).__name__, operands, sources, result, sys._getframe(), first_node
                )

        return finish

    def wrapped(self, source: Any, tensor: Tensor) -> None:
        if not isinstance(tensor, Tensor) or replaying.depth or in_backward() or is_recording_program():
            return
        parent = self.values.of(source) if self.tracing and isinstance(source, Tensor) else None
        if not isinstance(tensor, nn.Parameter) and not tensor.requires_grad and parent is None:
            return
        stack = current_stack()
        if isinstance(tensor, nn.Parameter) or tensor.requires_grad:
            leaf = self.leaves.of(tensor, stack)
            leaf.born_in = self.values.here.module
            leaf.loaded = any(
                site.code.co_name in ("deepcopy", "load") for site in stack if site.whose != "user"
            )
        if self.tracing and not self.values.here.applying:
            op, site = (
                type(tensor).__name__ if isinstance(tensor, nn.Parameter) else "Variable",
                nearest_user_site(sys._getframe()),
            )
            parents = () if parent is None else (parent,)
            if self.leaves.table.get(tensor):
                self.values.new_leaf(tensor, op, site, parents, stack).foreign = None if parent else "data"
            else:
                value = self.values.new(op, site, parents, False)
                value.stack = stack
                self.values.assign(tensor, value)

    def swapping(self, first: Tensor, second: Tensor) -> Ending:
        leaves = [(tensor, self.leaves.forget(tensor)) for tensor in (first, second)]
        for tensor in (first, second):
            self.values.forget(tensor)
            self._backward.forget(tensor)

        def finish(result: Any, error: BaseException | None) -> None:
            for tensor, leaf in leaves:
                if leaf is not None:
                    self.leaves.remember(tensor, leaf)

        return finish

    def grad_mode_off(self, caller: FrameType) -> None:
        if not torch.is_grad_enabled():
            return
        kind: Any = "set_grad_enabled"
        if caller.f_code.co_filename == _GRAD_MODE_FILE and caller.f_back is not None:
            kind, caller = "no_grad", caller.f_back
        if not self.tracing and whose_file(caller.f_code.co_filename) != "user":
            self.values.here.grad_off = None
            return
        switch = self.values.here.grad_off = GradSwitch(nearest_user_site(caller), kind)
        if caller.f_code.co_name == GRAD_MODE_DECORATOR:
            with variables_of(caller) as variables:
                decorated = code_of(variables.get("func"))
            if decorated is not None and whose_file(decorated.co_filename) == "user":
                switch.decorated = decorated

    def inference_mode_on(self, caller: FrameType) -> None:
        self.grad_mode_off(caller)
        if self.values.here.grad_off is not None and torch.is_grad_enabled():
            self.values.here.grad_off.kind = "inference_mode"

    def forward_mode(self) -> None:
        self.run.differentiated_otherwise = True
        if not self.tracing and not is_recording_program():
            self._schedule.symptom(("forward mode", nearest_user_site(sys._getframe())))

    def backward(
        self, roots: Sequence[Any], inputs: Sequence[Any], accumulate: bool, create_graph: bool
    ) -> Ending | None:
        if self.tracing:
            self._resume_after_step()
            switchboard.refresh_thread()
        return self._backward.begin(roots, inputs, accumulate, create_graph)

    def backward_finished(self) -> None:
        thread = self._backward.thread
        if thread.finished:
            thread.finished = False
            self._on_pass()

    def function(self, function: type, args: tuple[Any, ...], transformed: bool) -> Ending | None:
        return self.apply(function, args, {}, transformed)

    def apply(
        self, cls: type, args: tuple[Any, ...], options: dict[str, Any], transformed: bool
    ) -> Ending | None:
        sampled = self.replay.apply(self.rules.of(cls), cls, args, options) if self.replay else None
        return _both(sampled, self._calls.apply(cls, (*args, *options.values()), transformed))

    def derivative(self, function: type, mode: Mode, node: Any, given: tuple[Any, ...]) -> Ending | None:
        if mode != "vjp":
            return None
        sampled = self.replay.derivative(self.rules.of(function), node, given) if self.replay else None
        return _both(sampled, self._calls.derivative(function, node, given))

    def function_traced(self, function: type, stack: TracedStack) -> Ending:
        return self._calls.function_traced(function, stack)

    def rule_fired(self, rule: type) -> None:
        self._calls.fired(rule)

    def rule_traced(self, rule: type) -> None:
        self._calls.traced(self.rules.of(rule), dynamo_taps.traced_stack(dynamo_taps.current_translator()))

    def code_traced(self, code: CodeType, stack: TracedStack) -> None:
        self._calls.code_traced(code, stack)

    def forward_fetched(self, owner: type, caller: FrameType) -> None:
        self._calls.fetched(owner, caller)

    def compiled(self) -> None:
        self.run.compiled_calls += 1
        self._resume_after_step()

    def exported(self) -> Ending:
        self._calls.exporting.append(nearest_user_site(sys._getframe()))

        def finish(result: Any, error: BaseException | None) -> None:
            self._calls.exporting.pop()
            self._schedule.symptom(("export", self.run.backward_passes))

        return finish

    def optimizer_extended(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizers.extended(optimizer)

    def step(self, optimizer: torch.optim.Optimizer, with_closure: bool) -> Ending | None:
        if with_closure:
            return self._after_closure
        self._optimizers.step(optimizer)
        return self._pause_for_optimizer() if self.tracing else None

    def _after_closure(self, optimizer: torch.optim.Optimizer, error: BaseException | None) -> None:
        """Only now has the closure made the gradients."""
        self._optimizers.of(optimizer).facts.takes_closure = True
        self._optimizers.step(optimizer)

    def zero_grad(self, owner: torch.optim.Optimizer | nn.Module) -> Ending | None:
        self._optimizers.zero_grad(owner)
        return self._pause_for_optimizer() if self.tracing and not isinstance(owner, nn.Module) else None

    def _pause_for_optimizer(self) -> Ending:
        if not self.values.here.stepping:
            self.values.here.stepping = True
            switchboard.pause_ops()
        return self._resume_after_step

    def _resume_after_step(self, *_: Any) -> None:
        """Also called from later events, since a step that raises never says that it ended."""
        if self.values.here.stepping:
            self.values.here.stepping = False
            switchboard.resume_ops()

    def scaler_step(self, optimizer: torch.optim.Optimizer | None) -> None:
        if optimizer is None:
            self._backward.scaled = True
        else:
            self._optimizers.scaler_step(optimizer)


def _both(first: Ending | None, second: Ending | None) -> Ending | None:
    if first is None or second is None:
        return first or second

    def finish(result: Any, error: BaseException | None) -> None:
        second(result, error)
        first(result, error)

    return finish


class _RuleObserver(_events.Observer):
    """A `Rule` is one op to the recorder: it guards its own inside."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def call(self, rule: type, run: Callable[[], Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        ending = self._contained(self._begin, rule, args, kwargs)
        if ending is None:
            return run()
        try:
            result = run()
        except BaseException as error:
            self._contained(ending, None, error)
            raise
        self._contained(ending, result, None)
        return result

    def _begin(self, rule: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Ending | None:
        if switchboard.in_compiled_call() and not is_recording_program() and not in_backward():
            facts = self._recorder.rules.of(rule)
            if facts.counts.forward == 0:
                facts.graph_break = nearest_user_site(sys._getframe()), "it could not be traced"
        return self._recorder.apply(rule, args, kwargs, False)

    def ran(self, rule: type, mode: Mode) -> None:
        if mode == "vjp" and not replaying.depth:
            self._contained(self._recorder.rule_fired, rule)

    def traced(self, rule: type) -> None:
        self._contained(self._recorder.rule_traced, rule)

    def _contained(self, action: Callable[..., Any], *args: Any) -> Any:
        try:
            with unobserved():
                return action(*args)
        except Exception as error:
            self._recorder.failed(error)
            return None


dynamo_taps.never_compile(_RuleObserver.call)
dynamo_taps.never_compile(_RuleObserver._contained, nor_callees=True)
dynamo_taps.never_compile(_RuleObserver.ran, nor_callees=True)
