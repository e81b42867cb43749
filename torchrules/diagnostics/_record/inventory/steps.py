"""Optimizer steps, and what the first of them do to the weights."""

import sys
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchrules._rule.autocast import HALVES
from torchrules._torch.probes import Invisible, is_capturing_stream, is_recording_program
from torchrules.diagnostics._record.facts import (
    JournalEntry,
    LeafFacts,
    Measurement,
    Movement,
    OptimizerFacts,
)
from torchrules.diagnostics._record.inventory import Inventory
from torchrules.diagnostics._record.inventory.optimizers import stepped_by
from torchrules.diagnostics._record.measuring import sample_of
from torchrules.diagnostics._record.patches import installer
from torchrules.diagnostics._record.patches.listener import Ending, Listener, both
from torchrules.diagnostics._record.sites import nearest_user_site

#: Weights that have not moved, and the replicas of a distributed run, are followed for this many steps.
MOST_STEPS = 64
_MOST_GROUPS = 8
_MOST_NARROW = 64
_MOST_REPLICAS = 8


@dataclass
class _Start:
    """A sample of a leaf's values before its first step, and how many of them had a gradient."""

    values: Tensor
    pushed: Measurement


class Steps(Listener):
    """Counts every step, and follows those that are traced or early."""

    def __init__(self, inventory: Inventory) -> None:
        self._run, self._schedule, self._meter = inventory.run, inventory.schedule, inventory.meter
        self._leaves, self._optimizers = inventory.leaves, inventory.optimizers
        self._ties, self._journal = inventory.ties, inventory.journal
        #: Whether there is anything to follow in steps that are not traced.
        self._is_waiting = True
        #: The leaves that are not yet known to have moved.
        self._still: dict[OptimizerFacts, dict[LeafFacts, _Start]] = {}
        self._finished = 0

    def step(self, optimizer: Optimizer, with_closure: bool) -> Ending | None:
        if with_closure and not (known := self._optimizers.of(optimizer).facts).steps:
            self._schedule.first_step(known)  # Its passes are yet to come.
        followed = None
        if self._schedule.tracing or self._is_waiting or self._run.backward_passes <= self._journal.last_pass:
            followed = self._follow(
                optimizer, self._optimizers.of(optimizer).facts, with_closure=with_closure
            )
        if with_closure:
            return both(followed, self._after_closure)
        if facts := self._optimizers.note_step(optimizer):
            followed = both(followed, self._await_return(facts))
        return both(followed, installer.pause_for_step()) if self._schedule.tracing else followed

    def _await_return(self, facts: OptimizerFacts) -> Ending:
        """Count the step as one that raised, and return the ending that takes that back if it returns."""
        facts.raising_since = facts.raising_since if facts.raised else self._run.backward_passes
        facts.raised += 1

        def finish(result: object, error: BaseException | None) -> None:
            facts.raised = 0

        return finish

    def _after_closure(self, optimizer: Optimizer, error: BaseException | None) -> None:
        """Count a step with a closure, which has made its gradients only now."""
        self._optimizers.of(optimizer).facts.events.add("closure")
        self._optimizers.note_step(optimizer)

    def _follow(self, optimizer: Optimizer, facts: OptimizerFacts, *, with_closure: bool) -> Ending | None:
        """Sample weights and gradients before a step that is not counted yet. The ending sees what it changed."""
        number, site = facts.steps + 1, nearest_user_site(sys._getframe(1))
        if is_recording_program() or is_capturing_stream():
            return None
        groups = stepped_by(optimizer)
        parameters = [p for group in groups for p in group]
        is_sampled = number <= 2 or (self._journal.is_open and not facts.is_torchs)
        before = {
            p: sample
            for p in (_leaves_to_sample(groups) if is_sampled else ())
            if (sample := sample_of(p)) is not None
        }
        finished = self._finished
        if has_several_ranks():
            self._run.world_size = torch.distributed.get_world_size()

        def look() -> Callable[[], JournalEntry] | None:
            if number <= 2:
                self._start(facts, before, number)
                self._ties.inspect(parameters)
            if number <= MOST_STEPS and has_several_ranks():
                self._fingerprint(parameters, number)
            return self._journal.measure_step(facts, parameters, site) if self._journal.is_open else None

        early = None if with_closure else look()

        def finish(result: object, error: BaseException | None) -> None:
            commit = look() if with_closure else early  # Only now has the closure made the gradients.
            # If another optimizer stepped meanwhile, this one only wraps it.
            if commit is not None and finished == self._finished:
                commit().moved = (
                    None if facts.is_torchs else [self._changes(sample, p) for p, sample in before.items()]
                )
            self._finished += 1
            self._compare(optimizer, facts, number)

        return finish

    def release(self) -> None:
        self._still.clear()

    def _start(self, facts: OptimizerFacts, before: dict[Tensor, Tensor], number: int) -> None:
        """Keep the samples from before an optimizer's first step, for the leaves that have a gradient."""
        if number == 1 and len(self._still) < _MOST_GROUPS:
            still = self._still[facts] = {}
            for parameter, values in before.items():
                gradient = sample_of(parameter.grad)
                if gradient is not None:
                    with Invisible():
                        pushed = self._meter.changes(gradient.nan_to_num(0, 0, 0), gradient.new_zeros(()))
                    still[self._leaves.of(parameter)] = _Start(values, pushed)

    def _compare(self, optimizer: Optimizer, facts: OptimizerFacts, number: int) -> None:
        """Compare each leaf with its start, at ever longer intervals, until it is known to have moved."""
        still = self._still.get(facts, {})
        for leaf, start in list(still.items()) if number & (number - 1) == 0 else ():
            tensor = self._leaves.tensor_of(leaf)
            if tensor is None or number > MOST_STEPS or (leaf.movement and leaf.movement.has_moved):
                del still[leaf]
            elif not _has_zero_rate(tensor, optimizer):
                dtype, moved = str(tensor.dtype).removeprefix("torch."), self._changes(start.values, tensor)
                leaf.movement = Movement(dtype, tensor.dtype in HALVES, number, start.pushed, moved)
        if not still:
            self._still.pop(facts, None)
        self._is_waiting = number < 2 * MOST_STEPS and bool(self._still or self._run.replicas)

    def _changes(self, sample: Tensor, tensor: Tensor) -> Measurement:
        now = sample_of(tensor)
        return (
            self._meter.changes(sample, now)
            if now is not None and now.shape == sample.shape
            else Measurement()
        )

    def _fingerprint(self, parameters: list[Tensor], number: int) -> None:
        """Fingerprint a few leaves and their gradients, for the comparison between ranks."""
        replicas = self._run.replicas
        held = {self._leaves.of(p): p for p in parameters if type(p) in (Tensor, torch.nn.Parameter)}
        if number == 1:
            fed = [leaf for leaf, tensor in held.items() if tensor.grad is not None]
            fed = [leaf for leaf in fed if held[leaf].shape == leaf.shape]  # A shard is no copy.
            # The first and the last of each model. A parameter outside any is a model by itself.
            for order in (fed, fed[::-1]):
                for leaf in {leaf.owner.root if leaf.owner else leaf: leaf for leaf in order}.values():
                    if len(replicas) < _MOST_REPLICAS:
                        replicas.setdefault(leaf, {})
        for leaf in replicas.keys() & held.keys():
            values, gradient = self._meter.fingerprints([held[leaf], held[leaf].grad])
            replicas[leaf][number] = values, gradient


def has_several_ranks() -> bool:
    group = torch.distributed
    return group.is_available() and group.is_initialized() and group.get_world_size() > 1


def _has_zero_rate(parameter: Tensor, optimizer: Optimizer) -> bool:
    """Whether the parameter's learning rate is zero."""
    rates = (group.get("lr") for group in optimizer.param_groups if id(parameter) in map(id, group["params"]))
    return any(isinstance(rate, int | float) and rate == 0 for rate in rates)


def _leaves_to_sample(groups: list[list[Tensor]]) -> list[Tensor]:
    """The leaves to sample: those whose updates may be rounded away, and a few of each group."""
    narrow = [p for group in groups for p in group if p.dtype in HALVES]
    few = [p for group in groups[:_MOST_GROUPS] for p in (*group[:1], *group[-2:])]
    return [*few, *sorted(narrow, key=Tensor.dim)[:_MOST_NARROW]]
