"""A derivative runs in the precision that its `forward` really used."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrules._torch.eager import autocast_active

#: The device types on which autocast is on, and to which dtype.
State = tuple[tuple[str, torch.dtype], ...]

HALVES = (torch.float16, torch.bfloat16)


class Precision(NamedTuple):
    autocast: State = ()
    #: Whether the derivative gets its half-precision tensors in float32.
    widens: bool = False


class Usage:
    """The precisions in which the ops of one run of `forward` computed."""

    def __init__(self, entry: State) -> None:
        self.entry = entry
        #: The state under which an op gave half precision.
        self.lowered: State = ()
        #: Whether an op computed in full precision with autocast off.
        self.has_island = False
        #: Whether a module ran under autocast, which may have lowered steps inside an op, as it does a GRU's.
        self.has_module = False

    def note(self, results: Sequence[Tensor]) -> None:
        for result in results:
            kind = result.device.type
            is_on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
            if result.dtype in HALVES:
                self.lowered = state() if is_on else self.lowered
            elif result.is_floating_point() and not is_on and kind in dict(self.entry or state()):
                self.has_island = True

    def precision(self, tensors: Sequence[Tensor]) -> Precision:
        """The precision for the derivative, given the inputs and results. If `forward` mixed two, it is the higher."""
        if self.has_island:
            return Precision(widens=True)
        return Precision(self.lowered or state_for(self.entry, tensors))


def state_for(entry: State, tensors: Sequence[Tensor]) -> State:
    """The derivative's state, where only the inputs and results tell of the precision."""
    return entry if any(tensor.dtype in HALVES for tensor in tensors) else ()


def widened(tensors: Sequence[Any]) -> list[Any]:
    return [t.float() if t is not None and t.dtype in HALVES else t for t in tensors]


def state() -> State:
    if not autocast_active():
        return ()
    return tuple(
        [(kind, torch.get_autocast_dtype(kind)) for kind in _kinds() if torch.is_autocast_enabled(kind)]
    )


def under(wanted: State, function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, made to run under this autocast state."""
    function = functools.partial(_run_uncached, function) if wanted else function
    return function if wanted == state() else functools.partial(_run_under, dict(wanted), function)


def _run_uncached(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run without autocast's cache, in which torch 2.10 would leave a weight's cast that has no history."""
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        return function(*args, **kwargs)
    finally:
        torch.set_autocast_cache_enabled(was_enabled)


def _run_under(
    dtypes: dict[str, torch.dtype], function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    with contextlib.ExitStack() as stack:
        for kind in _kinds():
            if kind in dtypes or torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, dtypes.get(kind), enabled=kind in dtypes))
        return function(*args, **kwargs)


@functools.cache
def _kinds() -> list[str]:
    accelerator = torch.accelerator.current_accelerator()
    return ["cpu", *filter(torch.amp.is_autocast_available, [accelerator.type] if accelerator else [])]
