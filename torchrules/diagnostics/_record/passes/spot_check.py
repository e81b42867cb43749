"""The spot check, which is cheap enough for every backward pass: a look at the loss and at one gradient.

On a device the two numbers are read a pass or more later, once they are ready, so that nothing waits for them.
"""

import collections
import math
import weakref
from collections.abc import Sequence
from threading import get_ident
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrules._torch.probes import Invisible, is_capturing_stream, readable
from torchrules.diagnostics._record.facts import LeafFacts, Measurement, Origin, Pass
from torchrules.diagnostics._record.inventory.leaves import Leaves
from torchrules.diagnostics._record.stacks import Stack

#: Up to this many numbers, asking Python is quicker than dispatching a reduction.
_FEW = 1024
#: The host may run this many passes ahead of the device.
_MOST_FLAGS = 1024


def loss_is_finite(loss: Any) -> bool:
    """Whether a loss on the CPU is finite. One on a device passes, and is flagged later."""
    if type(loss) is not Tensor or not loss.is_cpu:
        return True
    number = loss.item() if loss.numel() == 1 else _total(loss)
    return number - number == 0


class Suspect(NamedTuple):
    """Where a graph's structure says that a NaN is likeliest to be born, and the leaves that it would reach."""

    origin: Origin
    leaves: list[LeafFacts]


class NonfinitePass(NamedTuple):
    """A pass that is over and had a non-finite gradient, with the leaves that are taken to have got it."""

    during: Pass
    leaves: list[LeafFacts]


class _Flag(NamedTuple):
    """One pass's spot check, on its way from the device."""

    during: Pass
    #: On the host, once `event` has passed: the sum of the loss, and the gradient's largest size.
    numbers: Tensor
    event: Any
    suspects: dict[bool, Suspect]


class _Choice(NamedTuple):
    """The leaf that is looked at, and the thread that trains it."""

    leaf: weakref.ref[Tensor]
    thread: int
    is_short: bool
    was_zero: bool


class SpotCheck:
    """Looks at one leaf far from the loss, which a NaN or a zero born anywhere on the way would reach."""

    def __init__(self) -> None:
        self._choice: _Choice | None = None
        self._flags: collections.deque[_Flag] = collections.deque()
        #: Of the last checked pass, on a device: its stack, and its suspects by whether the loss is finite.
        self.stack: Stack = ()
        self.suspects: dict[bool, Suspect] = {}
        self.nonfinite_pass: NonfinitePass | None = None

    @property
    def is_on_device(self) -> bool:
        leaf = self._choice and self._choice.leaf()
        return leaf is not None and not leaf.is_cpu

    def choose(self, tensors: Sequence[Tensor], leaves: Leaves) -> None:
        """Choose the leaf among those of a checked pass, which go from the nearest to the loss to the farthest."""
        leaf = min(tensors[-2:], key=Tensor.numel)
        is_short = leaf.dim() == 1 and len(leaf) < _FEW
        was_zero = leaves.of(leaf).gradients["zero"].streak > 0
        self._choice = _Choice(weakref.ref(leaf), get_ident(), is_short, was_zero)

    def forget(self) -> None:
        self._choice = None

    def looks_well(self, loss: Any, index: int, scaled: bool) -> bool:
        """Whether the chosen leaf's gradient is finite, and has not become zero."""
        choice = self._choice
        # Reading `.grad` while its own thread clears it crashes torch.
        leaf = choice.leaf() if choice and choice.thread == get_ident() else None
        gradient = None if leaf is None else leaf.grad
        if choice is None or leaf is None:
            return True
        if not leaf.is_cpu:
            self._raise_flag(Pass(index, self.stack, True, False, scaled), loss, gradient)
            return self.read_flags(wait=False)
        if type(gradient) is not Tensor:
            return True
        try:
            number = sum(gradient.tolist()) if choice.is_short else _total(gradient)
        except (RuntimeError, TypeError):  # It is sparse, or its shape has changed.
            number = _total(gradient)
        if number == 0 and not choice.was_zero:
            return bool(gradient.any())
        return number - number == 0

    def read_flags(self, *, wait: bool) -> bool:
        """Read the flags of the passes that the device has finished, and return whether all was well."""
        while self._flags and not is_capturing_stream():
            flag = self._flags[0]
            if wait or len(self._flags) > _MOST_FLAGS:
                flag.event.synchronize()
            elif not flag.event.query():
                break
            loss, size = self._flags.popleft().numbers.tolist()
            if not (math.isfinite(loss) and math.isfinite(size)):
                flag.during.loss = Measurement(abs(loss)).health
                if suspect := flag.suspects.get(math.isfinite(loss)):
                    flag.during.nonfinite_origin = suspect.origin
                    self.nonfinite_pass = NonfinitePass(flag.during, suspect.leaves)
            elif size != 0 or (self._choice and self._choice.was_zero):
                continue
            self._flags.clear()  # The later ones only show what followed from it.
            return False
        return True

    def _raise_flag(self, during: Pass, loss: Any, gradient: Tensor | None) -> None:
        """Start copying the loss and the gradient's size to the host, without waiting for them."""
        if type(loss) is not Tensor or loss.is_cpu or not has_events(loss.device) or is_capturing_stream():
            return
        with Invisible():
            data = None if gradient is None else readable(gradient)
            total = loss.detach().real.sum(dtype=torch.float32)
            size = total.new_ones(()) if data is None else data.abs().max().to(total)
            # Into memory that is not pinned, CUDA's copy would wait after all.
            numbers = torch.empty(2, dtype=total.dtype, device="cpu", pin_memory=loss.is_cuda or loss.is_xpu)
            numbers.copy_(torch.stack([total, size]), non_blocking=True)
        self._flags.append(_Flag(during, numbers, record_event(loss.device), self.suspects))


def record_event(device: torch.device) -> Any:
    """An event that passes once the device has done all that it has been asked so far."""
    backend = torch.get_device_module(device)
    event = backend.Event()
    if hasattr(backend, "current_stream"):
        event.record(backend.current_stream(device))
    else:
        event.record()
    return event


def has_events(device: torch.device) -> bool:
    return hasattr(getattr(torch, device.type, None), "Event")


def _total(tensor: Tensor) -> complex:
    """The sum of a dense tensor, or 1 for a sparse one, so that it counts as finite and not zero."""
    return tensor.detach().sum().item() if tensor.layout is torch.strided else 1.0
