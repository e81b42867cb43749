"""The trainable tensors: where each was born, what gradient it got, and whether it changed."""

import itertools
from collections.abc import Iterable

import torch

from torchrules._torch.eager import version
from torchrules.diagnostics._record.facts import LeafFacts, Measurement, Origin, Pass, RunFacts
from torchrules.diagnostics._record.measuring import Meter, sizes_now
from torchrules.diagnostics._record.stacks import Stack
from torchrules.diagnostics._record.weak_table import WeakTable

#: Sampled gradient sizes kept for each leaf.
MOST_SIZES = 64
#: How many leaves that are not parameters are recorded at their first gradient. Later ones wait for a second.
_MOST_INPUTS = 64

#: Leaves whose values are being compared, each with its fingerprint if one was taken.
Watched = list[tuple[torch.Tensor, LeafFacts, Measurement | None]]


class Leaves:
    def __init__(self, run: RunFacts) -> None:
        self.table: WeakTable[LeafFacts] = WeakTable()
        #: Orders the making of leaves, optimizers and values, and the writes to them.
        self.clock = itertools.count(1)
        self._run = run
        self._listed: set[LeafFacts] = set()
        self._states: WeakTable[tuple[int, float | None]] = WeakTable()
        self._prune_at = 4096
        self._inputs = 0

    def of(self, tensor: torch.Tensor, born: Stack = ()) -> LeafFacts:
        """The facts of a leaf tensor, made when it is first met. `born` is the stack that made it, if that was seen."""
        leaf = self.table.get(tensor)
        if leaf is None:
            shape = () if torch.nn.parameter.is_lazy(tensor) or tensor.is_nested else tuple(tensor.shape)
            leaf = LeafFacts(
                born, next(self.clock) if born else 0, isinstance(tensor, torch.nn.Parameter), shape
            )
            self.remember(tensor, leaf)
        return leaf

    def remember(self, tensor: torch.Tensor, leaf: LeafFacts) -> None:
        self.table.set(tensor, leaf)
        leaf.identity = id(tensor)

    def tensor_of(self, leaf: LeafFacts) -> torch.Tensor | None:
        tensor: torch.Tensor | None = self.table.owner_at(leaf.identity)
        return tensor if tensor is not None and self.table.get(tensor) is leaf else None

    def enlist(self, leaf: LeafFacts) -> LeafFacts:
        """Add the leaf to the run's record, where it outlives its tensor."""
        if leaf not in self._listed:
            if len(self._listed) >= self._prune_at:
                self._prune()
            self._listed.add(leaf)
            self._run.leaves.append(leaf)
        return leaf

    def received(self, leaf: LeafFacts, reading: Measurement, during: Pass) -> None:
        """Log the size of the gradient that a checked pass gave the leaf."""
        # An input that requires grad is a new leaf on every step, and only the first few are worth keeping.
        if leaf.is_parameter or leaf.gradients or self._inputs < _MOST_INPUTS:
            self._inputs += not (leaf.is_parameter or leaf.gradients)
            self.enlist(leaf)
        _note_gradient(leaf, reading, during)

    def look_again_at_zeros(self, held: Iterable[tuple[torch.Tensor, LeafFacts]]) -> None:
        """Measure again the gradients that were last seen to be zero, which may have recovered in an unchecked pass."""
        zeros = [
            (tensor.grad, leaf) for tensor, leaf in held if leaf.gradients["zero"].streak and tensor.is_leaf
        ]
        readings = sizes_now(gradient for gradient, _ in zeros)
        recovered = [
            leaf for (_, leaf), reading in zip(zeros, readings) if reading.size and not reading.health
        ]
        past = {_place_of(leaf.gradients["zero"].detail) for leaf in recovered}
        for _, leaf in zeros:
            if _place_of(leaf.gradients["zero"].detail) in past:
                leaf.gradients["zero"].detail = None  # If it is still zero, that has another cause.
        for leaf in recovered:
            leaf.gradients.add("finite", self._run.backward_passes)

    def _prune(self) -> None:
        """Drop dead leaves that hardly trained, so that a script which makes new ones in each step fills no memory."""
        alive = {leaf for _, leaf in self.table.items()}
        leaves = self._run.leaves
        leaves[1024:] = [leaf for leaf in leaves[1024:] if leaf in alive or leaf.gradients.times > 1]
        self._listed = set(leaves)
        self._prune_at = 2 * len(leaves) + 1024

    def forget(self, tensor: torch.Tensor) -> LeafFacts | None:
        self._states.pop(tensor)
        return self.table.pop(tensor)

    def watch_values(self, meter: Meter, *, thoroughly: bool) -> Watched:
        """Start to measure the leaves that no optimizer is known to be updating, for `note_changes`."""
        watched = [
            (tensor, leaf)
            for tensor, leaf in self.table.items()
            if _may_stand_still(leaf)
            and leaf in self._listed
            and tensor.requires_grad
            and not torch.nn.parameter.is_lazy(tensor)
        ]
        if not watched:
            return []
        # Writes through `.data` and fused kernels leave the version alone.
        readings = (
            meter.fingerprints(tensor for tensor, _ in watched) if thoroughly else [None] * len(watched)
        )
        return [(tensor, leaf, reading) for (tensor, leaf), reading in zip(watched, readings)]

    def note_changes(self, watched: Watched, index: int) -> None:
        """Log whether each watched leaf has changed since the last look. The meter must have been read."""
        for tensor, leaf, reading in watched:
            before = self._states.get(tensor)
            fingerprint = None if reading is None else reading.size
            if fingerprint == 0:
                leaf.events.add("all zero", index)
            if before is not None:
                comparable = before[1] is not None and fingerprint is not None
                if before[1] != fingerprint if comparable else before[0] != version(tensor):
                    leaf.values.add("changed", index)
                elif comparable:
                    leaf.values.add("same", index)
                fingerprint = before[1] if fingerprint is None else fingerprint
            self._states.set(tensor, (version(tensor), fingerprint))

    def clear(self) -> None:
        self.table.clear()
        self._states.clear()


def _place_of(origin: Origin | None) -> object:
    return origin and (origin.node, origin.site)


def _may_stand_still(leaf: LeafFacts) -> bool:
    """Whether the leaf has never been seen to move, or has lately had no gradient to move it."""
    has_moved = leaf.steps["applied"] or leaf.values["changed"]
    return bool(leaf.steps["missing"].streak or leaf.gradients["zero"].streak or not has_moved)


def _note_gradient(leaf: LeafFacts, reading: Measurement, during: Pass) -> None:
    if reading.size is None:
        leaf.gradients.add("unreadable", during.index)
        return
    if len(leaf.sizes) < MOST_SIZES // 2 or during.index - leaf.sizes[-1][0] > during.index // 16:
        leaf.sizes.append((during.index, reading.size))
        if len(leaf.sizes) > MOST_SIZES:
            del leaf.sizes[1::2]
    if reading.health:
        leaf.gradients.add(
            "nonfinite", during.index, detail=None if leaf.gradients["nonfinite"].streak else during
        )
    else:
        leaf.gradients.add("finite" if reading.size else "zero", during.index)
