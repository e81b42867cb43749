"""Follows every backward pass, and checks those that the schedule picks."""

import math
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchrules._torch import functorch
from torchrules._torch.autograd_graph import in_backward, next_node_number
from torchrules._torch.probes import is_capturing_stream, is_recording_program
from torchrules.diagnostics._record.counting import RunCounter, replaying
from torchrules.diagnostics._record.facts import Leaf, Pass, RuleCall, Run, Stack, user_sites
from torchrules.diagnostics._record.leaves import Leaves
from torchrules.diagnostics._record.listener import Ending
from torchrules.diagnostics._record.measuring import Meter
from torchrules.diagnostics._record.optimizers import Optimizers
from torchrules.diagnostics._record.passes import GraphWalker, PassCheck, is_finite_on_cpu
from torchrules.diagnostics._record.provenance import Provenance
from torchrules.diagnostics._record.schedule import FIRST_PASSES, Schedule
from torchrules.diagnostics._record.sites import current_stack
from torchrules.diagnostics._record.tracer import Tracer

#: Kinds of traced pass that are kept, each as its first and its latest.
MOST_KINDS = 24
#: Histories are dropped after this many passes in a row, or a running average would hold them all.
MOST_EPOCHS = 64
_MOST_WATCHED_AT_FIRST = 200
_GRADCHECK_FILE = torch.autograd.gradcheck.__code__.co_filename


class _Thread(threading.local):
    last_node = 0
    #: A pass has ended here and has not been announced.
    finished = False


class Backward:
    def __init__(
        self,
        run: Run,
        schedule: Schedule,
        counter: RunCounter,
        leaves: Leaves,
        optimizers: Optimizers,
        values: Provenance,
        tracer: Tracer,
        meter: Meter,
        on_traced: Callable[[PassCheck], None],
    ) -> None:
        self.thread = _Thread()
        #: Passes under way. Shared by threads, because a device's own threads run the nodes.
        self.running: list[PassCheck] = []
        self.calls: list[RuleCall] = []
        self.scaled = False
        self._run = run
        self._schedule = schedule
        self._counter = counter
        self._leaves = leaves
        self._optimizers = optimizers
        self._values = values
        self._tracer = tracer
        self._meter = meter
        self._on_traced = on_traced
        self._lock = threading.RLock()
        self._walker = GraphWalker(run)
        self._kinds: dict[object, list[Pass]] = {}
        self._slots: dict[tuple[Stack, int], Leaf] = {}
        #: A leaf far from the loss, which a NaN born anywhere on the way would reach.
        self._sentinel: Callable[[], Tensor | None] = lambda: None
        self._known_spoiled = False
        #: How many custom derivatives the last pass ran.
        self._derivatives: int | None = None
        self._derivatives_before = 0

    def begin(
        self, roots: Sequence[Any], inputs: Sequence[Any], accumulate: bool, create_graph: bool
    ) -> Ending | None:
        if replaying.depth or self._values.here.applying or is_recording_program():
            return None
        if in_backward():
            inner = self._walker.walk(roots) if self.running and accumulate else None
            if inner is not None:
                self.running[-1].nested += inner.leaves.values()
            return None
        shape = next_node_number() - self.thread.last_node, self._derivatives
        self._derivatives_before = self._counter.derivatives
        plain = accumulate and len(roots) == 1 and not functorch.depth()
        spoiled = plain and not self._schedule.tracing and not is_finite_on_cpu(roots[0])
        if (
            self._schedule.checks(shape) or (spoiled and not self._known_spoiled)
        ) and not is_capturing_stream():
            check = self._start_check(roots, inputs, accumulate)
            if spoiled and check.graph and (number := check.graph.guess_forward_nonfinite()) is not None:
                check.record.nonfinite_origin = check.origin(check.graph, number)
            return lambda results, error: self._finish_check(check, results, error, create_graph)

        def finish(results: Any, error: BaseException | None) -> None:
            sentinel = self._sentinel() if plain else None
            if error is None and (sentinel is None or is_finite_on_cpu(sentinel.grad) or self._known_spoiled):
                self._count(None, accumulate)
            else:
                self._finish_check(self._start_check(roots, inputs, accumulate), results, error, create_graph)

        return finish

    def release(self) -> None:
        self.running.clear()
        self._sentinel = lambda: None

    def forget(self, tensor: Tensor) -> None:
        if self._sentinel() is tensor:
            self._sentinel = lambda: None

    def _start_check(self, roots: Sequence[Any], inputs: Sequence[Any], accumulate: bool) -> PassCheck:
        traced = self._schedule.tracing
        record = Pass(self._run.backward_passes + 1, current_stack(), accumulate, bool(inputs), self.scaled)
        graph = self._walker.walk(roots)
        check = PassCheck(record, roots, graph, self._leaves, self._meter, self._values if traced else None)
        # `gradcheck` feeds zeros and one-hot cotangents on purpose, which say nothing about training.
        probing = any(site.code.co_filename == _GRADCHECK_FILE for site in record.stack)
        for position, tensor in enumerate(() if probing else inputs):
            if isinstance(tensor, Tensor):
                check.ask(tensor, self._leaf_for(tensor, record.stack, position))
        if traced:
            record.escapes = self._tracer.take_escapes()
            record.calls, self.calls = self.calls, []
            if graph is not None:
                # In a large graph, only a symptom is worth a hook on every node.
                worthwhile = record.index > 1 or len(graph.nodes) < _MOST_WATCHED_AT_FIRST
                graph.watch(self._meter, thoroughly=self._schedule.thorough and worthwhile)
        self.running.append(check)
        return check

    def _leaf_for(self, tensor: Tensor, stack: Stack, position: int) -> Leaf:
        """An input that is made anew on every step is followed by where it is asked for."""
        leaf = self._leaves.of(tensor) if tensor.is_leaf else Leaf((), 0, False, ())
        if leaf.is_parameter or leaf.optimizers or len(self._slots) > 50_000:
            return leaf
        leaf.asked = True
        return self._slots.setdefault((tuple(user_sites(stack)), position), leaf)

    def _finish_check(
        self, check: PassCheck, results: Any, error: BaseException | None, create_graph: bool
    ) -> None:
        with self._lock:
            self._conclude(check, results, error, create_graph)

    def _conclude(
        self, check: PassCheck, results: Any, error: BaseException | None, create_graph: bool
    ) -> None:
        record = check.record
        self.running.remove(check)
        record.failed = error is not None
        if record.graphless:
            record.grad_off = self._values.here.grad_off if not torch.is_grad_enabled() else None
        # An optimizer's first step usually shows that most leaves need no comparing.
        compare = record.index > 1 or not self._run.optimizers
        check.finish(results, create_graph=create_graph, compare_values=compare)
        if record.traced:
            if record.index < FIRST_PASSES:
                elements = sum(math.prod(leaf.shape) for leaf in record.received)
                self._schedule.elements = max(self._schedule.elements, elements)
            self._keep(check)
            self._on_traced(check)
        elif record.failed:
            self._run.passes.append(record)
            del self._run.passes[2 * MOST_KINDS : -2 * MOST_KINDS]
        for leaf in record.received:
            if (leaf.zero_streak and leaf.zero_origin is None) or (
                leaf.nonfinite_streak == 1 and not record.traced
            ):
                self._schedule.symptom((leaf, "zero" if leaf.zero_streak else "nonfinite"))
            elif leaf.zero_streak in (4, 16):
                self._schedule.symptom((leaf, "zero", leaf.zero_streak))
        if check.graph is not None and record.accumulates and check.graph.leaves:
            deepest = list(check.graph.leaves.values())[-2:]
            self._sentinel = weakref.ref(min(deepest, key=Tensor.numel))
            self._known_spoiled = any(leaf.nonfinite_streak > 2 for leaf in record.received)
            if not self._run.optimizers:
                self._notice_absences(record)
        if error is None:
            self._count(record, record.accumulates)

    def _notice_absences(self, record: Pass) -> None:
        """With no optimizer to notice it, look here for a leaf that has stopped getting gradients."""
        for _, leaf in self._leaves.table.items():
            if leaf.receipts > 1 and leaf not in record.received:
                self._schedule.symptom((leaf, "absent"))

    def _keep(self, check: PassCheck) -> None:
        record, run, graph = check.record, self._run, check.graph
        run.traced_passes += 1
        record.previous = next((each.index for each in reversed(run.passes) if each.stack == record.stack), 0)
        size = 0 if graph is None else len(graph.nodes)
        kind = record.stack, size, len(record.received), record.failed, self._values.made
        kept = self._kinds.pop(kind, [])
        if len(kept) == 2:
            record.alike += kept[1].alike
            run.passes.remove(kept.pop())
        self._kinds[kind] = [*kept, record]
        run.passes.append(record)
        if len(self._kinds) > MOST_KINDS:
            for dropped in self._kinds.pop(list(self._kinds)[MOST_KINDS // 2]):
                run.passes.remove(dropped)
        if graph is not None and not kept and (size in run.node_sites or len(run.node_sites) < MOST_KINDS):
            makers = map(self._values.maker, graph.nodes)
            run.node_sites[size] = [maker.site if maker else None for maker in makers]

    def _count(self, checked: Pass | None, accumulate: bool) -> None:
        run, thread = self._run, self.thread
        run.backward_passes += 1
        thread.last_node, thread.finished = next_node_number(), True
        self._derivatives = self._counter.derivatives - self._derivatives_before
        self.scaled = False
        self._optimizers.after_pass(checked, accumulate)
        ops = self._values.next_epoch(run.backward_passes)
        if checked is not None and checked.roots and run.traced_passes % MOST_EPOCHS == 0:
            self._values.clear()
            self._tracer.clear()
        self._schedule.after_pass(ops)
