"""Follows every backward pass, and checks those that the schedule picks."""

import functools
import math
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchrules._torch import functorch
from torchrules._torch.autograd_graph import in_backward, next_node_number
from torchrules._torch.compiler import dispatch_modes
from torchrules._torch.eager import jit_tracing
from torchrules._torch.frames import never_compile
from torchrules._torch.probes import is_capturing_stream, is_recording_program, unobserved
from torchrules._torch.replays import backward_pass
from torchrules.diagnostics._record.facts import (
    FailedPasses,
    LeafFacts,
    Measurement,
    Pass,
    RuleCall,
    headline,
)
from torchrules.diagnostics._record.inventory import Inventory
from torchrules.diagnostics._record.passes.archive import Archive
from torchrules.diagnostics._record.passes.check import PassCheck
from torchrules.diagnostics._record.passes.graph import BackwardGraph, TooLarge
from torchrules.diagnostics._record.passes.lifetimes import Lifetimes
from torchrules.diagnostics._record.passes.saved_tensors import SavedMemory
from torchrules.diagnostics._record.passes.spot_check import SpotCheck, has_events, loss_is_finite
from torchrules.diagnostics._record.passes.terms import TermFlows, needs_every_flow
from torchrules.diagnostics._record.patches import installer, routine
from torchrules.diagnostics._record.patches.counting import RunCounter
from torchrules.diagnostics._record.patches.listener import Ending, Listener
from torchrules.diagnostics._record.patches.routine import replaying
from torchrules.diagnostics._record.sites import current_stack, is_inside_apply
from torchrules.diagnostics._record.stacks import Stack, user_site, user_sites
from torchrules.diagnostics._record.tracing.provenance import Provenance

#: Histories are dropped after this many passes in a row, or a running average would hold them all.
MOST_EPOCHS = 64
#: A graph with fewer nodes than this has all of them measured in the very first pass.
_MOST_WATCHED_AT_FIRST = 200
_MOST_SLOTS = 50_000
_GRADCHECK_FILE = torch.autograd.gradcheck.__code__.co_filename


class Backward(Listener):
    """Counts every pass, gives most only a spot check, and makes a `PassCheck` for the others."""

    follows_training = True

    def __init__(
        self, inventory: Inventory, values: Provenance, counter: RunCounter, on_pass: Callable[[], None]
    ) -> None:
        self._inventory, self._values, self._counter = inventory, values, counter
        self._run, self._schedule, self._meter = inventory.run, inventory.schedule, inventory.meter
        self._leaves, self._optimizers = inventory.leaves, inventory.optimizers
        self._journal = inventory.journal
        self._on_pass = on_pass
        #: Told of the end of each pass that was checked.
        self.on_checked: Callable[[], None] = lambda: None
        self._thread = values.here
        #: Passes under way. Shared by threads, because a device's own threads run the nodes.
        self.running: list[PassCheck] = []
        #: The traced calls of rules since the last traced pass.
        self.calls: list[RuleCall] = []
        self._scaled = False
        self._lock = threading.RLock()
        self._has_met_a_huge_graph = False
        self._archive = Archive(self._run, self._values)
        self._slots: dict[tuple[Stack, int], LeafFacts] = {}
        self._spot_check = SpotCheck()
        self._terms = TermFlows(self._run, self._leaves, self._values)
        self._lifetimes = Lifetimes(self._run, self._values)
        #: Gradients have been NaN for several passes, so a spot check has nothing new to find.
        self._known_nonfinite = False
        #: How many custom derivatives the last pass ran.
        self._derivatives: int | None = None
        self._derivatives_before = 0

    def takes_as_routine(self, roots: Sequence[Any]) -> bool:
        schedule = self._schedule
        if self._run.backward_passes >= schedule.quiet_until or len(roots) != 1 or replaying.depth:
            return False
        if backward_pass() != -1 or jit_tracing() or dispatch_modes():
            return False
        if (next_node_number() - self._thread.first_node, self._derivatives) not in schedule.seen:
            return False
        self._derivatives_before = self._counter.derivatives + routine.derivatives
        try:
            with unobserved():
                return self._known_nonfinite or loss_is_finite(roots[0])
        except Exception:  # `backward` meets the same error, and keeps it from the script.
            return False

    def routine_backward(self, arguments: Sequence[Any], error: BaseException | None) -> None:
        roots, passes = arguments[0], self._run.backward_passes + 1
        try:
            with unobserved():
                if error is None and (
                    self._known_nonfinite or self._spot_check.looks_well(roots[0], passes, self._scaled)
                ):
                    self._count(None, True)
                else:
                    self._finish_check(
                        self._start_check(roots, arguments[4], True), arguments[3], None, error
                    )
        except Exception as fault:
            self.failed(fault)
        if self._thread.has_finished:
            self._thread.has_finished = False
            self._on_pass()

    def backward(
        self, roots: Sequence[Any], inputs: Sequence[Any], accumulate: bool, create_graph: bool, retain: bool
    ) -> Ending | None:
        """Begin a pass that is not routine, and check it if the schedule or a non-finite loss calls for that."""
        schedule = self._schedule
        if schedule.tracing:
            installer.resume_after_step()
        if replaying.depth or is_recording_program():
            return None
        if in_backward():
            self._note_nested(roots, accumulate)
            return None
        if is_inside_apply(sys._getframe()):
            return None
        shape = next_node_number() - self._thread.first_node, self._derivatives
        if is_capturing_stream():
            self._run.could_not_see("the replays of a CUDA graph, whose backward passes are not counted")
        self._derivatives_before = self._counter.derivatives + routine.derivatives
        is_ordinary = accumulate and len(roots) == 1 and not functorch.depth()
        nonfinite = is_ordinary and not schedule.tracing and not loss_is_finite(roots[0])
        if (
            schedule.checks(shape) or (nonfinite and not self._known_nonfinite)
        ) and not is_capturing_stream():
            check = self._start_check(roots, inputs, accumulate)
            check.record.keeps_graph = retain
            if nonfinite:
                check.guess_nonfinite_origin()
            return functools.partial(self._finish_check, check, create_graph)

        def finish(results: Any, error: BaseException | None) -> None:
            if error is None and (not is_ordinary or self._looks_well(roots)):
                self._count(None, accumulate)
                self._advance(None)
            else:
                self._finish_check(self._start_check(roots, inputs, accumulate), create_graph, results, error)

        return finish

    def backward_finished(self) -> None:
        if self._thread.has_finished:
            self._thread.has_finished = False
            self._on_pass()

    def scaling(self) -> None:
        self._scaled = True

    def swapping(self, first: Tensor, second: Tensor) -> None:
        self._spot_check.forget()

    def settle(self) -> None:
        """Wait for the device, and log any non-finite gradient that the spot checks there have found."""
        self._spot_check.read_flags(wait=True)
        nonfinite_pass, self._spot_check.nonfinite_pass = self._spot_check.nonfinite_pass, None
        if nonfinite_pass is None:
            return
        for leaf in nonfinite_pass.leaves:
            if not leaf.gradients["nonfinite"].streak:
                self._leaves.received(leaf, Measurement(math.nan), nonfinite_pass.during)

    def _looks_well(self, roots: Sequence[Any]) -> bool:
        """Whether the spot check of the pass that has just run finds nothing new."""
        return self._known_nonfinite or self._spot_check.looks_well(
            roots[0], self._run.backward_passes + 1, self._scaled
        )

    def release(self) -> None:
        self.running.clear()
        self._spot_check.forget()

    def _walk(self, roots: Sequence[Any]) -> BackwardGraph | None:
        """The graph behind these roots. Once one has been too large, no other is walked."""
        if not self._has_met_a_huge_graph:
            try:
                return BackwardGraph(roots)
            except TooLarge as limit:
                self._has_met_a_huge_graph = True
                self._run.could_not_see(str(limit))
        return None

    def _note_nested(self, roots: Sequence[Any], accumulate: bool) -> None:
        """Credit the leaves of a pass inside another, as a reentrant checkpoint's is, to the outer one."""
        # A thread that has run no pass of its own is a device's, and works for whichever is under way.
        ours = [each for each in self.running if each.thread == threading.get_ident()]
        outer = ours if ours or self._thread.first_node else self.running[:]
        if outer and accumulate and (inner := self._walk(roots)):
            outer[-1].nested += inner.leaves.values()

    def _start_check(self, roots: Sequence[Any], inputs: Sequence[Any], accumulate: bool) -> PassCheck:
        """Walk the graph and, if the pass is traced, hook its nodes and take the forward pass's records."""
        traced = self._schedule.tracing
        # This pass is about to wait for the device anyway, and an earlier NaN is the one to blame.
        self.settle()
        record = Pass(self._run.backward_passes + 1, current_stack(), accumulate, bool(inputs), self._scaled)
        graph = self._walk(roots)
        check = PassCheck(record, roots, graph, self._inventory, self._values if traced else None)
        # `gradcheck` feeds zeros and one-hot cotangents on purpose, which say nothing about training.
        probing = any(site.code.co_filename == _GRADCHECK_FILE for site in record.stack)
        for position, tensor in enumerate(() if probing else inputs):
            if isinstance(tensor, Tensor):
                check.ask(tensor, self._leaf_for(tensor, record.stack, position))
        if traced:
            record.escapes = self._values.escapes.take()
            record.calls, self.calls = self.calls, []
            self._lifetimes.note_graph_ends(record)
            check.entry = self._journal.before_backward(record, roots, graph.leaves.values() if graph else ())
            if graph is not None:
                check.saved = SavedMemory(self._run, graph, self._values, self._meter, self)
                check.saved.before_pass()
                # In a large graph, only a symptom is worth a hook on every node.
                worthwhile = record.index > 1 or len(graph.nodes) < _MOST_WATCHED_AT_FIRST
                has_terms = needs_every_flow(check.parts, graph)
                graph.watch(self._meter, thoroughly=has_terms or (self._schedule.thorough and worthwhile))
        is_first = (
            not self._run.traced_passes and graph is not None and len(graph.nodes) < _MOST_WATCHED_AT_FIRST
        )
        if graph is not None and accumulate and (self._run.moves_gradients or is_first):
            for number, tensor in graph.leaves.items():
                leaf = self._leaves.of(tensor)
                if leaf.events["grad moved"] or not leaf.gradients:
                    graph.watch_arrival(self._meter, number)
        self.running.append(check)
        routine.ask_again()
        return check

    def _leaf_for(self, tensor: Tensor, stack: Stack, position: int) -> LeafFacts:
        """The facts of one of a pass's `inputs`. One that is new in each step is known by where it is asked for."""
        leaf = self._leaves.of(tensor) if tensor.is_leaf else LeafFacts((), 0, False, ())
        if leaf.is_weight or len(self._slots) > _MOST_SLOTS:
            return leaf
        leaf.events.add("asked for")
        return self._slots.setdefault((tuple(user_sites(stack)), position), leaf)

    def _finish_check(
        self, check: PassCheck, create_graph: bool, results: Any, error: BaseException | None
    ) -> None:
        """Finish the check, file its record, and choose what to trace and to spot-check next."""
        with self._lock:
            record = check.record
            self.running.remove(check)
            record.failed, record.error = error is not None, str(error or "")
            if record.graphless:
                record.grad_off = self._values.here.grad_off if not torch.is_grad_enabled() else None
            # An optimizer's first step usually shows that most leaves need no comparing.
            compare = record.index > 1 or not self._run.optimizers
            if check.entry:
                self._journal.after_backward(check.entry)
            check.finish(results, create_graph=create_graph, compare_values=compare)
            if record.traced:
                self._archive.add_traced(record, check.graph)
                self._inventory.names.after_pass(record, check.inputs)
                if record.accumulates and not record.failed:
                    self._follow_graph(check)
            elif record.failed:
                self._archive.add_failed(record)
            self._run.moves_gradients |= any(leaf.events["grad moved"] for leaf in record.received)
            self._schedule.review(record)
            if check.graph is not None and record.accumulates and check.graph.leaves:
                self._spot_check.choose(list(check.graph.leaves.values()), self._leaves)
                if self._spot_check.is_on_device:
                    self._prepare_for_flags(check)
                self._known_nonfinite = any(
                    leaf.gradients["nonfinite"].streak > 2 for leaf in record.received
                )
                if not self._run.optimizers:
                    self._schedule.notice_absences(record, (leaf for _, leaf in self._leaves.table.items()))
            if error is None:
                self._count(record, record.accumulates)
                self._advance(record)
                self.on_checked()
            elif isinstance(error, Exception):
                self._note_failure(record, error)

    def _note_failure(self, record: Pass, error: Exception) -> None:
        """Count a pass that raised, and trace the next in case the script goes on."""
        passes = self._run.backward_passes
        known = self._run.failures.setdefault(user_site(record.stack), FailedPasses())
        known.in_a_row = known.in_a_row + 1 if known.after == passes else 1
        known.times, known.after = known.times + 1, passes
        known.reason = headline(type(error), record.error)
        self._schedule.symptom((record.stack, "raised"))

    def _prepare_for_flags(self, check: PassCheck) -> None:
        """Give the spot check this graph's likely origins of a NaN, since it reads a device after the graph is gone."""
        self._spot_check.stack, self._spot_check.suspects = check.record.stack, check.suspects()
        devices = {tensor.device for tensor in check.graph.leaves.values()} if check.graph else ()
        for device in (each for each in devices if each.type not in ("cpu", "meta") and not has_events(each)):
            self._run.could_not_see(
                f"a NaN between the passes that were sampled, since {device.type} has no events; use --trace all"
            )

    def _follow_graph(self, check: PassCheck) -> None:
        """Record what each term of a traced pass trained, and what is left of its graph."""
        record, nested = check.record, [self._leaves.of(tensor) for tensor in check.nested]
        if check.graph and self._terms.record(record, check.parts, check.graph, check.reachable, nested):
            self._schedule.symptom((record.stack, "a term is flat"))
        if self._lifetimes.note_kept_graphs():
            self._schedule.symptom((record.stack, "graphs are kept"))

    def _count(self, checked: Pass | None, accumulate: bool) -> None:
        """Count a pass that ended well. `checked` is its record, if it has one."""
        run, thread, counter = self._run, self._thread, self._counter
        index = counter.passes = run.backward_passes = run.backward_passes + 1
        thread.first_node, thread.has_finished = next_node_number(), True
        self._derivatives = counter.derivatives + routine.derivatives - self._derivatives_before
        self._scaled = False
        if accumulate:
            self._optimizers.last_accumulating = index
        if checked is None:
            self._optimizers.last_unchecked = index
        else:
            self._optimizers.after_checked_pass(checked)

    def _advance(self, checked: Pass | None) -> None:
        """Begin the next pass's epoch of values, and let the schedule decide about it."""
        ops = self._values.next_epoch()
        if checked is not None and checked.roots and self._run.traced_passes % MOST_EPOCHS == 0:
            self._values.clear()
        self._schedule.after_pass(ops)


for _method in (Backward.takes_as_routine, Backward.routine_backward, Backward.backward_finished):
    never_compile(_method, nor_callees=True)
