"""The life of each gradient, read from the journal: which passes filled it, what changed it, and who applied it."""

import itertools
import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from torchrules.diagnostics._analysis.parameters import is_an_input_that_is_read
from torchrules.diagnostics._record.facts import JournalEntry, LeafFacts, Measurement
from torchrules.diagnostics._record.stacks import Site, Stack

#: What can go wrong with a gradient. Each comment names the journal entries of an `Occurrence`, in order.
Irregularity = Literal[
    "stale",  # A step applied what an earlier one had: that step, the pass that added to it, and this step.
    "reapplied",  # Two steps with no pass between them.
    "same loss",  # Two passes from one loss, and the step.
    "foreign",  # A pass, another optimizer's step that it was for, and this step.
    "probed",  # A pass that was run for an input's gradient, the next one, and the step.
    "scaled",  # A scaled pass, and the step.
    "never scaled",  # A pass that was not scaled, the unscaling, and the step.
    "unscaled twice",  # The script's own division, the unscaling, and the step.
    "clipped late",  # The step, and the clip.
    "clipped scaled",  # The clip, the unscaling, and the step.
    "clipped part",  # The clip, the pass that added more, and the step.
]

#: A scaled gradient that is divided by more than this is being unscaled, and not averaged.
_LEAST_SCALE = 1000


class Occurrence(NamedTuple):
    """One irregularity at one set of lines: its first journal entries, and the leaves that it affects."""

    entries: tuple[JournalEntry, ...]
    leaves: list[LeafFacts]
    #: The journal entries of each time that the irregularity was seen.
    repeats: list[tuple[JournalEntry, ...]]


@dataclass
class _Gradient:
    """The state of one `.grad` while the journal is replayed."""

    size: float | None = None
    sources: list[JournalEntry] = field(default_factory=list)
    #: The step that applied it as it is.
    applied: JournalEntry | None = None
    is_scaled: bool = False
    #: The latest clip that changed it.
    clip: JournalEntry | None = None
    #: The script's own division by the loss scale.
    division: JournalEntry | None = None
    #: Irregularities that are reported only if a step applies this gradient.
    pending: dict[Irregularity, tuple[JournalEntry, ...]] = field(default_factory=dict)


class Ledger:
    """Replays the journal, with one method for each kind of entry, and collects the irregularities."""

    def __init__(self, journal: list[JournalEntry | None]) -> None:
        self._found: dict[Irregularity, dict[tuple[JournalEntry, ...], list[LeafFacts]]] = defaultdict(dict)
        #: By the stack of a backward pass, the leaves whose gradient from it was seen to be applied, or cleared unused.
        self.applied: dict[Stack, set[LeafFacts]] = defaultdict(set)
        self.discarded: dict[Stack, set[LeafFacts]] = defaultdict(set)
        #: By line: the clips, and whether one of them met a gradient that was still to be applied.
        self.clips: dict[Site | None, list[JournalEntry]] = defaultdict(list)
        self.timely_clips: set[Site | None] = set()
        #: For each leaf, how many passes gave it a gradient although it was not in their graph, as under FSDP.
        self.filled_from_outside: Counter[LeafFacts] = Counter()
        self._gradients: dict[LeafFacts, _Gradient] = {}
        self._steps_after: dict[JournalEntry, list[JournalEntry]] = defaultdict(list)
        self._sees_scaling = any(entry and entry.scaled for entry in journal)
        replay = {
            "backward": self._backward,
            "step": self._step,
            "clip": self._clip,
            "write": self._write,
            "unscale": self._unscale,
        }
        for entry in journal:
            if entry is None:
                self._gradients.clear()
            else:
                replay[entry.kind](entry)

    def occurrences(self, kind: Irregularity) -> list[Occurrence]:
        """The occurrences of this irregularity, one for each set of lines."""
        by_lines: dict[object, Occurrence] = {}
        for entries, leaves in self._found[kind].items():
            known = by_lines.setdefault(tuple(entry.site for entry in entries), Occurrence(entries, [], []))
            known.leaves.extend(leaf for leaf in leaves if leaf not in known.leaves)
            known.repeats.append(entries)
        return list(by_lines.values())

    def _note(self, kind: Irregularity, leaf: LeafFacts, *entries: JournalEntry) -> None:
        self._found[kind].setdefault(entries, []).append(leaf)

    def _see(self, leaf: LeafFacts, size: float | None) -> _Gradient:
        """Update the state of the leaf's gradient with a size that was measured, and return it."""
        gradient = self._gradients.get(leaf) or _Gradient()
        if not size or not math.isfinite(size):
            for source in gradient.sources if size == 0 and not gradient.applied else ():
                self.discarded[source.stack].add(leaf)
            gradient = _Gradient()
        elif size != gradient.size:  # Something that was not seen has changed it, and may have done anything.
            gradient.sources = [] if gradient.applied else gradient.sources
            gradient.applied, gradient.is_scaled = None, gradient.is_scaled and gradient.size is None
        gradient.size, self._gradients[leaf] = size, gradient
        return gradient

    def _backward(self, entry: JournalEntry) -> None:
        for leaf in entry.before.keys() - entry.after.keys():
            self._see(leaf, None)  # A hook has stepped or moved it.
        # A leaf that is in some other pass's graph gets its gradient there, perhaps meanwhile on another thread.
        outside = ((leaf, sizes) for leaf, sizes in entry.outside.items() if not leaf.gradients)
        filled = {leaf: sizes for leaf, sizes in outside if sizes[0].size != sizes[1].size}
        self.filled_from_outside.update(leaf for leaf, (_, after) in filled.items() if after.size)
        filled |= {
            leaf: (entry.before.get(leaf, Measurement()), after) for leaf, after in entry.after.items()
        }
        for leaf, (before, after) in filled.items():
            gradient = self._see(leaf, before.size)
            if gradient.applied and gradient.sources:
                gradient.pending, gradient.sources = {"stale": (gradient.applied, entry)}, []
            elif gradient.clip and gradient.sources and gradient.sources[-1].stack == entry.stack:
                gradient.pending.setdefault("clipped part", (gradient.clip, entry))
            if twins := [each for each in gradient.sources if entry.roots and each.roots == entry.roots]:
                gradient.pending.setdefault("same loss", (twins[0], entry))
            gradient.sources.append(entry)
            gradient.size, gradient.applied, gradient.clip = after.size, None, None
            gradient.is_scaled = bool(entry.scaled)

    def _step(self, entry: JournalEntry) -> None:
        if entry.moved is not None and not any(reading.size for reading in entry.moved):
            return
        for leaf, before in entry.before.items():
            gradient = (
                self._see(leaf, before.size) if entry.optimizer else self._gradients.get(leaf, _Gradient())
            )
            if gradient.applied and gradient.sources and entry.optimizer:
                # A line search puts the weights back before it tries another step.
                if entry.replacements.get(leaf, -1) == gradient.applied.replacements.get(leaf, 0):
                    self._note("reapplied", leaf, gradient.applied, entry)
            elif gradient.sources:
                self._apply(leaf, gradient, entry)
            gradient.applied, gradient.pending = entry if gradient.size else None, {}
            gradient.size = entry.after[leaf].size if leaf in entry.after else gradient.size

    def _apply(self, leaf: LeafFacts, gradient: _Gradient, step: JournalEntry) -> None:
        """Note the irregularities of a gradient that this step is the first to apply."""
        for kind, entries in gradient.pending.items():
            self._note(kind, leaf, *entries, step)
        if gradient.is_scaled and step.optimizer:
            self._note("scaled", leaf, gradient.sources[-1], step)
        last = gradient.sources[-1]
        own = {each.optimizer for each in self._steps_after[last]}
        for source, following in () if "stale" in gradient.pending else itertools.pairwise(gradient.sources):
            others = [
                each for each in self._steps_after[source] if each.optimizer not in (None, *leaf.optimizers)
            ]
            if other := next((each for each in others if each.optimizer not in own), None):
                self._note("foreign", leaf, source, other, step)
            elif _reads_an_input(source) and not _reads_an_input(last):
                self._note("probed", leaf, source, following, step)
                break
        for source in gradient.sources:
            self.applied[source.stack].add(leaf)
            if step not in self._steps_after[source]:
                self._steps_after[source].append(step)

    def _unscale(self, entry: JournalEntry) -> None:
        for leaf in entry.optimizer.leaves if entry.optimizer else ():
            gradient = self._gradients.get(leaf)
            if gradient is None or gradient.size is None:
                continue
            if gradient.is_scaled and gradient.clip:
                gradient.pending.setdefault("clipped scaled", (gradient.clip, entry))
            if gradient.division:
                gradient.pending.setdefault("unscaled twice", (gradient.division, entry))
            plain = next((source for source in gradient.sources if source.scaled is False), None)
            if plain and self._sees_scaling:
                gradient.pending.setdefault("never scaled", (plain, entry))
            gradient.size, gradient.is_scaled = None, False

    def _clip(self, entry: JournalEntry) -> None:
        self.clips[entry.site].append(entry)
        for leaf, before in entry.before.items():
            gradient = self._see(leaf, before.size)
            if gradient.applied and gradient.sources:
                self._note("clipped late", leaf, gradient.applied, entry)
            elif before.size != 0:
                self.timely_clips.add(entry.site)
            if leaf in entry.after and entry.after[leaf].size != before.size:
                gradient.size, gradient.clip = entry.after[leaf].size, entry

    def _write(self, entry: JournalEntry) -> None:
        for leaf, after in entry.after.items():
            before = self._see(leaf, entry.before[leaf].size)
            if before.is_scaled and before.size and after.size and before.size > _LEAST_SCALE * after.size:
                before.division = entry
            self._see(leaf, after.size)


def shrinkage(clip: JournalEntry) -> float:
    """The largest factor by which the clip made any gradient smaller."""
    pairs = ((clip.before[leaf].size, after.size) for leaf, after in clip.after.items())
    return max((before / after for before, after in pairs if before and after), default=1)


def _reads_an_input(entry: JournalEntry) -> bool:
    return any(map(is_an_input_that_is_read, entry.after))
