"""Counting the runs of plain `autograd.Function`s and of `Rule`s, without tracing anything."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from torchrules import _events
from torchrules._events import Mode
from torchrules._torch.frames import never_compile
from torchrules._torch.functorch import is_batched_anywhere
from torchrules._torch.probes import is_recording_program
from torchrules.diagnostics._model import RuleCounts
from torchrules.diagnostics._record.facts import Tally
from torchrules.diagnostics._record.patches import installer
from torchrules.diagnostics._record.patches.functions import is_torchs_own
from torchrules.diagnostics._record.patches.listener import Counter, Listener, TracedStack
from torchrules.diagnostics._record.weak_table import WeakTable


class _Replaying(threading.local):
    depth = 0


replaying = _Replaying()


@contextmanager
def uncounted() -> Iterator[None]:
    """Keep the doctor's own runs of a Function out of the counts and the record."""
    replaying.depth += 1
    try:
        yield
    finally:
        replaying.depth -= 1


class RunCounter(Listener):
    """Counts from `start` to `stop`, on every thread. A count that compiled code hid is `None`."""

    hears_rules = True

    def __init__(self, *, counts_compiled: bool = False) -> None:
        self.counts_compiled = counts_compiled
        #: Derivatives of every class together.
        self.derivatives = 0
        #: How many backward passes have ended, if someone counts them.
        self.passes = 0
        self._lock = threading.RLock()
        self._by_class: WeakTable[tuple[RuleCounts, Tally]] = WeakTable()
        # A class defined inside a function is a new one on each call, but one line of a report.
        self._tallies: dict[tuple[str, str], Tally] = {}

    def start(self) -> None:
        installer.connect(self)

    def stop(self) -> None:
        installer.disconnect(self)

    def count(self, rule: type, mode: Mode) -> int | None:
        """How often this class has run in this mode."""
        entry = self._by_class.get(_events.rule_of(rule))
        runs: int | None = 0 if entry is None else entry[0][mode]
        return runs

    def counts(self) -> dict[type, RuleCounts]:
        """A copy of the counts of each class that is still alive."""
        with self._lock:
            return {rule: replace(counts) for rule, (counts, _) in self._by_class.items()}

    def totals(self) -> list[RuleCounts]:
        """The lines of the report's table of rules."""
        return list(self.totals_by_origin().values())

    def totals_by_origin(self) -> dict[tuple[str, str], RuleCounts]:
        """A copy of the counts for each module and qualified name."""
        with self._lock:
            return {origin: replace(tally.counts) for origin, tally in self._tallies.items()}

    def tally(self, rule: type) -> Tally:
        """The live counts for classes of this name. The report lists it from now on."""
        if is_torchs_own(rule):
            return Tally(RuleCounts(rule.__name__))
        with self._lock:
            return self._entry(rule)[1]

    def ran(self, rule: type, mode: Mode) -> None:
        if replaying.depth:
            return
        with self._lock:
            own, tally = self._by_class.get(rule) or self._entry(rule)
            if mode == "vjp":
                self.derivatives += 1
                tally.last_fired = self.passes + 1
            for runs in (own.__dict__, tally.counts.__dict__):
                if runs[mode] is not None:
                    runs[mode] += 1

    def counters_for(self, function: type) -> list[Counter] | None:
        return [] if is_torchs_own(function) else [self.ran]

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
            own, tally = self._entry(rule)
            for counts in (own, tally.counts):
                counts.forward = counts.vjp = counts.jvp = counts.vmap = None

    def _entry(self, rule: type) -> tuple[RuleCounts, Tally]:
        entry = self._by_class.get(rule)
        if entry is None:
            origin, name = (rule.__module__, rule.__qualname__), rule.__name__
            entry = RuleCounts(name), self._tallies.setdefault(origin, Tally(RuleCounts(name)))
            self._by_class.set(rule, entry)
        return entry


never_compile(RunCounter.ran, nor_callees=True)
