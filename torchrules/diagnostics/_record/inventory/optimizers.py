"""What each optimizer holds, and what it found there each time it stepped."""

import sys
from dataclasses import dataclass, field

import torch
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from torchrules._torch.eager import version
from torchrules.diagnostics._record.event_log import Events
from torchrules.diagnostics._record.facts import LeafFacts, OptimizerFacts, Pass, RunFacts
from torchrules.diagnostics._record.inventory.leaves import Leaves
from torchrules.diagnostics._record.measuring import sizes_now
from torchrules.diagnostics._record.patches import installer
from torchrules.diagnostics._record.patches.listener import Ending, Listener
from torchrules.diagnostics._record.schedule import FIRST_STEPS, Schedule
from torchrules.diagnostics._record.sites import current_stack, nearest_user_site, whose_class
from torchrules.diagnostics._record.stacks import Stack
from torchrules.diagnostics._record.weak_table import WeakTable

#: Scripts that make an optimizer for every task must not fill the memory.
MOST_OPTIMIZERS = 256
#: While all is well and passes are not checked, the gradients are looked at in one step of this many.
#: After the first steps that is rarer. Primes do not fall in step with a script's cycles.
INSPECT_EVERY, INSPECT_LATER_EVERY, _EARLY_STEPS = 7, 29, 200
_MOST_DISCARDS = 64
#: The most passes that are checked because an optimizer has begun to step less often.
_MOST_RECHECKED = 64


@dataclass
class _OptimizerState:
    """An optimizer's facts, and what the recorder remembers of it between events."""

    facts: OptimizerFacts
    #: How many backward passes had run when it was made, if that was seen.
    made_after: int
    #: The checked passes that gave its leaves gradients which are neither applied nor cleared yet.
    pending: list[Stack] = field(default_factory=list)
    all_had_gradients: bool = False
    writes: int = 0
    #: The leaves that had no gradient at the last inspection, and those whose gradient was zero.
    missing: set[LeafFacts] = field(default_factory=set)
    zero: list[LeafFacts] = field(default_factory=list)


class Optimizers(Listener):
    def __init__(self, run: RunFacts, leaves: Leaves, schedule: Schedule) -> None:
        self.table: WeakTable[_OptimizerState] = WeakTable()
        self._run = run
        self._leaves = leaves
        self._schedule = schedule
        #: The numbers of the latest backward pass that was checked, that was not, and that filled `.grad`.
        self._last_checked = self.last_unchecked = self.last_accumulating = 0
        self._last_stack: Stack = ()

    def of(self, optimizer: Optimizer, born: Stack = ()) -> _OptimizerState:
        """The entry for an optimizer, made when it is first met."""
        state = self.table.get(optimizer)
        if state is None:
            cls, born_at = type(optimizer), next(self._leaves.clock) if born else 0
            state = _OptimizerState(
                OptimizerFacts(cls.__name__, born, born_at, whose_class(cls) == "torch"),
                self._run.backward_passes if born else 0,
            )
            self.table.set(optimizer, state)
            if len(self._run.optimizers) >= MOST_OPTIMIZERS:
                retired = self._run.optimizers.pop(MOST_OPTIMIZERS // 2)
                for leaf in retired.leaves:
                    leaf.optimizers = [other for other in leaf.optimizers if other is not retired]
            self._run.optimizers.append(state.facts)
            self._read_groups(optimizer, state.facts)
        return state

    def optimizer_extended(self, optimizer: Optimizer) -> None:
        known = self.table.get(optimizer)
        if known is None:
            self.of(optimizer, current_stack())
        else:
            self._read_groups(optimizer, known.facts, len(known.facts.groups))

    def _read_groups(self, optimizer: Optimizer, facts: OptimizerFacts, start: int = 0) -> None:
        """Read its parameter groups anew, from number `start` on."""
        for leaf in (leaf for group in facts.groups[start:] for leaf in group):
            leaf.optimizers = [other for other in leaf.optimizers if other is not facts]
        del facts.groups[start:]
        for group in getattr(optimizer, "param_groups", [])[start:]:
            facts.groups.append([self._hold(parameter, facts) for parameter in group["params"]])

    def _hold(self, parameter: torch.Tensor, facts: OptimizerFacts) -> LeafFacts:
        leaf = self._leaves.enlist(self._leaves.of(parameter))
        leaf.trainable = parameter.requires_grad
        if facts not in leaf.optimizers:
            leaf.optimizers.append(facts)
        return leaf

    def after_checked_pass(self, checked: Pass) -> None:
        """Note which optimizers the pass gave gradients to."""
        self._last_checked, self._last_stack = self._run.backward_passes, checked.stack
        fed = {facts for leaf in checked.received for facts in leaf.optimizers} if checked.accumulates else ()
        for _, state in self.table.items():
            if state.facts in fed and len(state.pending) < _MOST_DISCARDS:
                state.pending.append(checked.stack)

    def zero_grad(self, owner: Optimizer | torch.nn.Module) -> Ending | None:
        known = self.table.by_id.get(id(owner))
        is_after_step = known is not None and known.facts.last_step_after == self._run.backward_passes
        # Right after a step, which is the usual case, there is nothing to lose.
        if not (known and is_after_step and "cleared" in known.facts.events):
            self._note_clearing(owner)
        return installer.pause_for_step() if self._schedule.tracing and isinstance(owner, Optimizer) else None

    def _note_clearing(self, owner: Optimizer | torch.nn.Module) -> None:
        """Note the clearing, and the passes whose gradients it throws away unapplied."""
        passes = self._run.backward_passes
        if isinstance(owner, Optimizer):
            states = [self.of(owner)]
            states[0].facts.events.add("own zero_grad")
        else:
            first = next((p for p in owner.parameters() if p.requires_grad), None)
            leaf = None if first is None else self._leaves.table.get(first)
            states = [state for _, state in self.table.items() if leaf and state.facts in leaf.optimizers]
        for state in states:
            facts = state.facts
            facts.events.add("cleared", passes, nearest_user_site(sys._getframe(1)))
            if facts.steps and self.last_accumulating > facts.last_step_after:
                self._schedule.symptom((facts, "cleared without a step"))
            for stack in state.pending:
                facts.discarded[stack] = facts.discarded.get(stack, 0) + 1
                if len(facts.recent_discards) < _MOST_DISCARDS:
                    facts.recent_discards.append(stack)
            state.pending.clear()

    def scaler_step(self, optimizer: Optimizer) -> None:
        state = self.of(optimizer)
        state.facts.events.add("scaler step")
        state.pending.clear()

    def note_step(self, optimizer: Optimizer) -> OptimizerFacts | None:
        """Count a step. Look at its gradients after a checked pass and now and then, and only then return its facts."""
        state = self.table.by_id.get(id(optimizer)) or self.of(optimizer)
        facts, passes = state.facts, self._run.backward_passes
        previous, facts.last_step_after = facts.last_step_after, passes
        facts.steps += 1
        if "nonzero rate" not in facts.events:
            rates = [group.get("lr") for group in optimizer.param_groups]
            if not all(isinstance(rate, int | float) and rate == 0 for rate in rates):
                facts.events.add("nonzero rate")
        if facts.steps <= FIRST_STEPS or passes - previous > facts.longest_pause:
            self._note_pace(state, previous)
        is_routine = state.all_had_gradients and self._last_checked <= previous and not facts.raised
        if is_routine and facts.steps % (
            INSPECT_EVERY if facts.steps < _EARLY_STEPS else INSPECT_LATER_EVERY
        ):
            return None
        self._look_at_gradients(optimizer, state, previous)
        return facts

    def _note_pace(self, state: _OptimizerState, previous: int) -> None:
        """Take note of one of the first steps, or of a pause that is longer than any before."""
        facts, passes = state.facts, self._run.backward_passes
        if facts.steps == 1:
            facts.first_step_after = passes
            previous = state.made_after  # The passes of an earlier phase were not waiting for it.
            self._schedule.first_step(facts)
        if passes - previous > facts.longest_pause:
            facts.longest_pause, facts.pausing_since = passes - previous, (previous, facts.steps - 1)
            if facts.steps > FIRST_STEPS:
                facts.applied, facts.discarded = (
                    dict.fromkeys(facts.applied, 0),
                    dict.fromkeys(facts.discarded, 0),
                )
        if facts.discarded:
            # Whether the gradients that it applies are like those thrown away shows only in checked passes.
            pauses = (
                facts.longest_pause
                if facts.steps <= FIRST_STEPS
                else min(2 * facts.longest_pause, _MOST_RECHECKED)
            )
            self._schedule.check_again(passes + pauses)

    def _look_at_gradients(self, optimizer: Optimizer, state: _OptimizerState, previous: int) -> None:
        """Record what this step finds in `.grad`. `previous` is how many passes had run at the step before."""
        facts, passes = state.facts, self._run.backward_passes
        parameters = [p for group in stepped_by(optimizer) for p in group]
        gradients = [gradient for p in parameters if (gradient := p.grad) is not None]
        complete = len(gradients) == len(parameters)
        cleared = facts.events["cleared"]
        is_empty = not gradients and cleared and cleared.last >= self.last_accumulating
        facts.inspected.add("empty" if is_empty else "fed", passes)
        if state.zero and self._last_checked <= previous:
            held = ((self._leaves.tensor_of(leaf), leaf) for leaf in state.zero)
            # On a device that would be a wait, so there it is left to the passes that are checked.
            self._leaves.look_again_at_zeros(
                (each, leaf) for each, leaf in held if each is not None and each.is_cpu
            )
        # Gradients that are zeroed in place never go missing, but they stop being written to.
        if gradients and version(gradients[0]):
            writes = sum(map(version, gradients))
            self._schedule.novelty((facts, writes - state.writes))
            state.writes = writes
        if complete and state.all_had_gradients and self._last_checked <= previous:
            return
        state.all_had_gradients = complete
        facts.step_site = nearest_user_site(sys._getframe(1))
        if self._last_checked == passes:
            facts.follows.add(self._last_stack)
        for stack in state.pending:
            facts.applied[stack] = facts.applied.get(stack, 0) + 1
        state.pending.clear()
        facts.recent_discards.clear()
        known = map(self._leaves.table.get, parameters)
        if any(leaf is None or facts not in leaf.optimizers for leaf in known):
            self._read_groups(optimizer, facts)
        if passes > previous or facts.steps == 1 or complete:
            self._inspect([(p, self._leaves.of(p)) for p in parameters], state, previous)

    def _inspect(
        self, held: list[tuple[torch.Tensor, LeafFacts]], state: _OptimizerState, previous: int
    ) -> None:
        """Log for each leaf whether this step applied its gradient, found none, or found it cleared."""
        facts, passes = state.facts, self._run.backward_passes
        all_checked = self.last_unchecked <= previous
        zeroed = self._zeroed(held, facts, previous)
        was_missing, state.missing = state.missing, {leaf for p, leaf in held if p.grad is None} | zeroed
        state.zero = [leaf for _, leaf in held if leaf.gradients["zero"].streak]
        for _, leaf in held:
            leaf.trainable = True
            steps, received, missing = leaf.steps, leaf.gradients.last > previous, leaf in state.missing
            # What an unchecked pass did is not known, so the last checked one is taken to have been like it.
            probably_received = received or (not all_checked and steps["cleared"].streak)
            went_without = (
                all_checked and leaf.gradients and not received and not leaf.events["grad assigned"]
            )
            if missing and probably_received and (clearing := self._late_clearing(leaf, facts)):
                steps.add("cleared", passes, clearing.site, bool(clearing.detail))
            elif missing or went_without:
                steps.add("missing", passes)
                if steps["applied"] and steps["missing"].streak in (1, 8, 64):
                    self._schedule.symptom((leaf, steps["missing"].streak))
            # A gradient that is cleared in place is never `None`, so its mere presence does not show a new one.
            elif received or all_checked or leaf in was_missing or not steps["applied"]:
                if not leaf.gradients and (all_checked or self._was_filled_from_outside(leaf)):
                    leaf.events.add("grad assigned")
                steps.add("applied", passes)

    def _was_filled_from_outside(self, leaf: LeafFacts) -> bool:
        """Whether a traced pass changed the leaf's gradient without having it in its graph, as under FSDP."""
        sizes = (entry.outside[leaf] for entry in self._run.journal if entry and leaf in entry.outside)
        return any(before.size != after.size for before, after in sizes)

    def _late_clearing(self, leaf: LeafFacts, facts: OptimizerFacts) -> Events | None:
        """The latest clearing of the leaf's gradient, if no backward pass came after it."""
        latest = max(leaf.events["grad cleared"], facts.events["cleared"], key=lambda events: events.last)
        return latest if latest.last >= self.last_accumulating > 0 else None

    def _zeroed(
        self, held: list[tuple[torch.Tensor, LeafFacts]], facts: OptimizerFacts, previous: int
    ) -> set[LeafFacts]:
        """The leaves whose gradients were zeroed in place after their backward pass, and not filled again."""
        suspects = [
            (parameter.grad, leaf)
            for parameter, leaf in held
            if leaf.gradients["finite"].last > previous and self._late_clearing(leaf, facts)
        ]
        readings = sizes_now(gradient for gradient, _ in suspects) if suspects else []
        return {leaf for (_, leaf), reading in zip(suspects, readings) if reading.size == 0}


def stepped_by(optimizer: Optimizer) -> list[list[torch.Tensor]]:
    """The tensors of each group that a step is meant to update.

    A master weight need not require grad. A parameter that lies wholly in other ranks' shards is empty here.
    """
    return [
        [
            p
            for p in group["params"]
            if (p.requires_grad or (type(p) is torch.Tensor and p.grad is not None))
            and (is_lazy(p) or p.numel())
        ]
        for group in optimizer.param_groups
    ]
