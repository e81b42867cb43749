"""Counting the runs of plain `autograd.Function`s and of `Rule`s, without tracing anything."""

import functools
import sys
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from torchrules import _events
from torchrules._events import Mode
from torchrules._torch.frames import never_compile
from torchrules._torch.functorch import is_batched_anywhere
from torchrules._torch.probes import is_recording_program
from torchrules.diagnostics._model import RuleCounts
from torchrules.diagnostics._record.facts import RuleTotals
from torchrules.diagnostics._record.patches import installer, routine
from torchrules.diagnostics._record.patches.functions import is_torchs_own
from torchrules.diagnostics._record.patches.listener import Listener, TracedStack
from torchrules.diagnostics._record.patches.routine import replaying
from torchrules.diagnostics._record.weak_table import WeakTable

#: With the GIL, Python changes threads only at a call or a loop, so a sum needs no lock.
_HAS_GIL = getattr(sys, "_is_gil_enabled", lambda: True)()


class _Runs(NamedTuple):
    """The counts of one class, and those that it shares with others of its name."""

    own: RuleCounts
    totals: RuleTotals


class RunCounter(Listener):
    """Counts from `start` to `stop`, on every thread. A count that compiled code hid is `None`."""

    hears_rules = True

    def __init__(self, *, counts_compiled: bool = False) -> None:
        self.counts_compiled = counts_compiled
        #: Derivatives of every class together, apart from those that `routine` counts.
        self.derivatives = 0
        #: How many backward passes have ended, if someone counts them.
        self.passes = 0
        self._lock = threading.RLock()
        self._by_class: WeakTable[_Runs] = WeakTable()
        # A class defined inside a function is a new one on each call, but one line of a report.
        self._totals: dict[tuple[str, str], RuleTotals] = {}

    def start(self) -> None:
        installer.connect(self)

    def stop(self) -> None:
        installer.disconnect(self)

    def count(self, rule: type, mode: Mode) -> int | None:
        """How often this class has run in this mode."""
        routine.settle()
        entry = self._by_class.get(_events.rule_of(rule))
        runs: int | None = 0 if entry is None else entry.own[mode]
        return runs

    def counts(self) -> dict[type, RuleCounts]:
        """A copy of the counts of each class that is still alive."""
        routine.settle()
        with self._lock:
            return {rule: replace(runs.own) for rule, runs in self._by_class.items()}

    def totals(self) -> list[RuleCounts]:
        """The lines of the report's table of rules."""
        return list(self.totals_by_origin().values())

    def totals_by_origin(self) -> dict[tuple[str, str], RuleCounts]:
        """A copy of the counts for each module and qualified name."""
        routine.settle()
        with self._lock:
            return {origin: replace(totals.counts) for origin, totals in self._totals.items()}

    def totals_of(self, rule: type) -> RuleTotals:
        """The live counts for classes of this name. The report lists it from now on."""
        if is_torchs_own(rule):
            return RuleTotals(RuleCounts(rule.__name__))
        return self._runs_of(rule).totals

    def ran(self, rule: type, mode: Mode) -> None:
        if replaying.depth:
            return
        own, totals = self._by_class.by_id.get(id(rule)) or self._runs_of(rule)
        if mode == "vjp":
            self.derivatives += 1
            totals.last_fired = self.passes + 1
        ours, shared = own.__dict__, totals.counts.__dict__
        if ours[mode] is not None:
            ours[mode] += 1
        if shared[mode] is not None:
            shared[mode] += 1

    def counters_for(self, function: type) -> list[routine.Counter] | None:
        if not _HAS_GIL:
            return None
        return (
            [] if is_torchs_own(function) else [functools.partial(self._add_earlier, self._runs_of(function))]
        )

    def _add_earlier(self, runs: _Runs, forward: int, vjp: int) -> None:
        """Add runs that `routine` has counted since it was last settled."""
        if vjp:
            runs.totals.last_fired = max(runs.totals.last_fired, self.passes)
        for counts in (runs.own, runs.totals.counts):
            if counts.forward is not None and counts.vjp is not None:
                counts.forward, counts.vjp = counts.forward + forward, counts.vjp + vjp

    def traced(self, rule: type) -> None:
        if not self.counts_compiled:
            self._lose_count(rule)

    def function(self, function: type, args: tuple[Any, ...], transformed: bool) -> None:
        if is_torchs_own(function) or is_recording_program():
            return
        self.ran(function, "forward")
        if transformed and any(isinstance(arg, torch.Tensor) and is_batched_anywhere(arg) for arg in args):
            self.ran(function, "vmap")

    def function_unseen(self, function: type) -> None:
        self.function(function, (), False)

    def derivative(self, function: type, mode: Mode, node: Any, given: tuple[Any, ...]) -> None:
        if not is_torchs_own(function) and not is_recording_program():
            self.ran(function, mode)

    def function_traced(self, function: type, stack: TracedStack) -> Any:
        def finish(_: Any, error: BaseException | None) -> None:
            # After a graph break it runs eagerly, where it is counted.
            if error is None and not is_torchs_own(function):
                self._lose_count(function)

        return finish

    def _lose_count(self, rule: type) -> None:
        """Mark its counts as unknown, since compiled code runs it unseen."""
        with self._lock:
            own, totals = self._runs_of(rule)
            for counts in (own, totals.counts):
                counts.forward = counts.vjp = counts.jvp = counts.vmap = None

    def _runs_of(self, rule: type) -> _Runs:
        with self._lock:
            runs = self._by_class.get(rule)
            if runs is None:
                origin, name = (rule.__module__, rule.__qualname__), rule.__name__
                own, totals = RuleCounts(name), self._totals.setdefault(origin, RuleTotals(RuleCounts(name)))
                runs = _Runs(own, totals)
                self._by_class.set(rule, runs)
            return runs


def _under_lock(ran: Callable[..., None]) -> Callable[..., None]:
    def locked(self: RunCounter, rule: type, mode: Mode) -> None:
        with self._lock:
            ran(self, rule, mode)

    return locked


if not _HAS_GIL:
    RunCounter.ran = _under_lock(RunCounter.ran)  # type: ignore[method-assign]
never_compile(RunCounter.ran, nor_callees=True)
