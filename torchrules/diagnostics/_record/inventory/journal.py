"""Writes down what traced steps do with each `.grad`: fill it, unscale it, clip it, apply it."""

import sys
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, Literal

from torch import Tensor
from torch.optim import Optimizer

from torchrules._torch.autograd_graph import in_backward, node_number
from torchrules._torch.eager import version
from torchrules._torch.patch_points import CLIPPERS, CLIPPING_FILE
from torchrules._torch.probes import memory_of
from torchrules.diagnostics._record.facts import (
    JournalEntry,
    LeafFacts,
    Measurement,
    OptimizerFacts,
    Pass,
    RunFacts,
)
from torchrules.diagnostics._record.inventory.leaves import Leaves
from torchrules.diagnostics._record.inventory.optimizers import Optimizers
from torchrules.diagnostics._record.measuring import Meter
from torchrules.diagnostics._record.patches import installer
from torchrules.diagnostics._record.patches.listener import Finish, Listener
from torchrules.diagnostics._record.schedule import Schedule
from torchrules.diagnostics._record.sites import frames_from, nearest_user_site
from torchrules.diagnostics._record.stacks import Site, user_site

#: The first entries are kept, and the latest.
_FIRST_ENTRIES, _MOST_ENTRIES = 160, 240

_ABSENT = Measurement(0.0)


class Journal(Listener):
    def __init__(
        self, run: RunFacts, leaves: Leaves, optimizers: Optimizers, schedule: Schedule, meter: Meter
    ) -> None:
        self._run = run
        self._leaves = leaves
        self._optimizers = optimizers
        self._schedule = schedule
        self._meter = meter
        #: The latest backward pass that was written down, and its place among all events.
        self.last_pass = 0
        self._last_order = 0
        #: For a leaf that is given another's gradient, as a master weight is, that other leaf.
        self._sources: dict[LeafFacts, LeafFacts] = {}

    @property
    def is_open(self) -> bool:
        """Whether every pass since the last entry was traced, so that the journal has no gap."""
        return self._run.backward_passes <= self.last_pass

    def before_backward(
        self, during: Pass, roots: Iterable[Any], tensors: Iterable[Tensor]
    ) -> JournalEntry | None:
        """Write down a traced pass that accumulates, with the sizes of its leaves' gradients so far."""
        if not self.is_open:
            self._add(None)
        self.last_pass = during.index
        if not during.accumulates:
            return None
        held = {self._leaves.of(tensor): tensor for tensor in tensors}
        self._note_updates_by_hand(held)
        entry = JournalEntry("backward", user_site(during.stack), self._sizes(held), stack=during.stack)
        # Only a leaf that no optimizer holds can stand in the graph for one that is stepped.
        if not all(leaf.optimizers for leaf in held):
            stepped = (leaf for optimizer in self._run.optimizers for leaf in optimizer.leaves)
            outside = self._tensors(leaf for leaf in stepped if leaf not in held and not leaf.gradients)
            entry.outside = {leaf: (size, size) for leaf, size in self._sizes(outside).items()}
        losses = (root for root in roots if isinstance(root, Tensor) and root.grad_fn and root.numel() == 1)
        entry.roots = tuple((node_number(loss.grad_fn), loss.output_nr) for loss in losses)
        if any(root.scaled for root in during.roots):
            entry.scaled = True
        elif entry.roots and not during.scaled and not any(root.gradient_of for root in during.roots):
            entry.scaled = False  # A cotangent that is given, or a gradient in the loss, may carry the scale.
        self._add(entry)
        return entry

    def after_backward(self, entry: JournalEntry) -> None:
        """Measure again the gradients of the leaves outside the graph."""
        for leaf, size in self._sizes(self._tensors(entry.outside)).items():
            entry.outside[leaf] = entry.outside[leaf][0], size

    def measure_step(
        self, optimizer: OptimizerFacts, parameters: list[Tensor], site: Site | None
    ) -> Callable[[], JournalEntry]:
        """Measure the gradients that a step is about to apply. The result writes the step down, once it is over."""
        held = {self._leaves.of(tensor): tensor for tensor in parameters}
        held |= self._tensors(self._sources[leaf] for leaf in held if leaf in self._sources)
        entry, before = JournalEntry("step", site, self._sizes(held), optimizer=optimizer), _versions(held)
        if self._schedule.tracing:
            entry.replacements = {leaf: leaf.events["replaced"].times for leaf in held}

        def commit() -> JournalEntry:
            # Some optimizers work in the gradient's own memory.
            entry.after = self._sizes({leaf: held[leaf] for leaf, _ in _versions(held) - before})
            self._add(entry)
            return entry

        return commit

    def unscaling(self, optimizer: Optimizer) -> None:
        if self.is_open:
            site = nearest_user_site(sys._getframe())
            self._add(JournalEntry("unscale", site, optimizer=self._optimizers.of(optimizer).facts))

    def note_source(self, source: LeafFacts, receiver: LeafFacts) -> None:
        """Remember that `receiver` is given `source`'s gradient, as a master weight is."""
        if source is not receiver and not source.optimizers and receiver.optimizers:
            self._sources[receiver] = source
            source.events.add("grad handed on", detail=receiver)

    def clipping(self) -> None:
        if self._schedule.tracing and not (in_backward() or installer.ops_are_paused()):
            self._entry("clip", nearest_user_site(sys._getframe()))

    def clipping_op(self, read: Tensor | None, written: list[Tensor], caller: FrameType) -> Finish | None:
        """Follow an op inside torch's functions that clip, which reads one leaf's `.grad` or writes to gradients."""
        frames = (frame for frame in frames_from(caller) if frame.f_code.co_filename == CLIPPING_FILE)
        if not any(frame.f_code.co_name in CLIPPERS for frame in frames):
            return None
        entry = self._entry("clip", nearest_user_site(caller))
        if read is not None and read.is_leaf and (leaf := self._leaves.of(read)) not in entry.before:
            entry.before |= self._sizes({leaf: read})
        if not written:
            return None
        changed = set(map(id, written))
        held = {
            leaf: tensor for leaf, tensor in self._tensors(entry.before).items() if id(tensor.grad) in changed
        }
        return lambda _: entry.after.update(self._sizes(held))

    def writing_op(self, op: str, written: dict[LeafFacts, Tensor], caller: FrameType) -> Finish | None:
        """Follow an op of the script's that writes to tensors which may be these leaves' gradients."""
        held = {
            leaf: tensor
            for leaf, tensor in self._tensors(written).items()
            if tensor.grad is not None and memory_of(tensor.grad) is memory_of(written[leaf]) is not None
        }
        if not held:
            return None
        entry = self._entry("clip" if "clamp" in op or "clip" in op else "write", nearest_user_site(caller))
        entry.before = self._sizes(held) | entry.before
        return lambda _: entry.after.update(self._sizes(held))

    def _sizes(self, held: dict[LeafFacts, Tensor]) -> dict[LeafFacts, Measurement]:
        """The size of the gradient of each leaf, which is zero where there is none."""
        gradients = {leaf: gradient for leaf, tensor in held.items() if (gradient := tensor.grad) is not None}
        return dict.fromkeys(held, _ABSENT) | dict(zip(gradients, self._meter.sizes(gradients.values())))

    def _tensors(self, leaves: Iterable[LeafFacts]) -> dict[LeafFacts, Tensor]:
        return {leaf: tensor for leaf in leaves if (tensor := self._leaves.tensor_of(leaf)) is not None}

    def _note_updates_by_hand(self, leaves: Iterable[LeafFacts]) -> None:
        """Write down the script's own updates of these leaves as steps, after the pass that they used."""
        since = self._last_order
        steps: dict[Site | None, JournalEntry] = {}
        for leaf in leaves:
            update = max(
                leaf.events["stepped in place"],
                leaf.events["stepped out of place"],
                key=lambda each: each.order,
            )
            # A recurrent state carries a gradient that was read long ago into each new tensor.
            is_fresh = update is leaf.events["stepped in place"] or leaf.events["grad read"].order > since
            if update.order > since and is_fresh:
                steps.setdefault(update.site, JournalEntry("step", update.site)).before[leaf] = Measurement()
                self._last_order = max(self._last_order, update.order)
        journal = self._run.journal
        at = len(journal)
        while steps and at and (last := journal[at - 1]) and last.kind == "write":
            at -= 1  # The script clears after it updates.
        journal[at:at] = steps.values()

    def _entry(self, kind: Literal["clip", "write"], site: Site | None) -> JournalEntry:
        """The entry for this line's op. Its ops in a row, as in a loop over parameters, share one."""
        last = self._run.journal[-1] if self._run.journal else None
        if last is not None and (last.kind, last.site) == (kind, site):
            return last
        entry = JournalEntry(kind, site)
        self._add(entry)
        return entry

    def _add(self, entry: JournalEntry | None) -> None:
        journal = self._run.journal
        journal.append(entry)
        if len(journal) > _MOST_ENTRIES:
            journal[_FIRST_ENTRIES : _FIRST_ENTRIES - _MOST_ENTRIES + 1] = [None]


def _versions(held: dict[LeafFacts, Tensor]) -> set[tuple[LeafFacts, int]]:
    """Each leaf that has a gradient, with the version of that gradient."""
    return {
        (leaf, version(gradient)) for leaf, tensor in held.items() if (gradient := tensor.grad) is not None
    }
