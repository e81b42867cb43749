"""Builds the parts that record a run, and starts and stops them together."""

from collections.abc import Callable
from types import FrameType

from torchrules.diagnostics._record.facts import RunFacts
from torchrules.diagnostics._record.inventory import Inventory
from torchrules.diagnostics._record.inventory.steps import Steps
from torchrules.diagnostics._record.passes.backward import Backward
from torchrules.diagnostics._record.passes.checkpoints import Checkpoints
from torchrules.diagnostics._record.patches import installer, routine
from torchrules.diagnostics._record.patches.counting import RunCounter
from torchrules.diagnostics._record.rules.calls import RuleCalls
from torchrules.diagnostics._record.schedule import Schedule
from torchrules.diagnostics._record.tracing.tracer import Tracer


class Recorder:
    """Fills `run` with facts between `start` and `stop`. Each part is a `Listener` for its own events."""

    def __init__(
        self,
        counter: RunCounter,
        *,
        verify: bool,
        trace_all: bool,
        on_pass: Callable[[], None],
        on_failure: Callable[[Exception], None],
    ) -> None:
        self.run = RunFacts()
        schedule = Schedule(self.run, trace_all=trace_all, changed=self._switch_tracing)
        self._inventory = inventory = Inventory(self.run, schedule, counter)
        self._steps = Steps(inventory)
        self._tracer = Tracer(inventory)
        self.leaves, self.rules, self.values = inventory.leaves, inventory.rules, self._tracer.values
        self._backward = Backward(inventory, self.values, counter, on_pass)
        checkpoints = Checkpoints(inventory, self.values)
        self._calls = RuleCalls(inventory, self.values, self._backward, checkpoints, verify=verify)
        self.verifier = self._calls.verifier
        self._listeners = (
            *(inventory.optimizers, inventory.journal, inventory.ties, self._steps),
            *(self._tracer, self._backward, checkpoints, self._calls, self._calls.compiling),
        )
        for listener in self._listeners:
            listener.on_failure = on_failure

    def start(self) -> None:
        installer.connect(*self._listeners)

    def stop(self) -> None:
        installer.resume_after_step()
        installer.disconnect(*self._listeners)

    def settle(self, frames: list[FrameType]) -> None:
        """Bring the record up to date before it is read. `frames`, outermost first, give things their names."""
        run, leaves, meter = self.run, self.leaves, self._inventory.meter
        routine.settle()
        if run.backward_passes or run.crash or run.passes:
            self._backward.settle()
            self._inventory.names.take(frames)
            self._calls.taping.compare()
            leaves.look_again_at_zeros(leaves.table.items())
            watched = leaves.watch_values(meter, thoroughly=not run.cut_short)
            meter.read()
            leaves.note_changes(watched, run.backward_passes + 1)

    def release(self) -> None:
        """Let go of every tensor, weakly held ones too."""
        for holder in (self._inventory.meter, self.values, self.leaves):
            holder.clear()
        for part in (self._backward, self._steps, self._calls.taping):
            part.release()

    def _switch_tracing(self) -> None:
        self._tracer.tracing = self._inventory.schedule.tracing
        if not self._tracer.tracing:
            self.values.clear()
            self._inventory.meter.clear()
        self._calls.reconsider()
        installer.refresh()
