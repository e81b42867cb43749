"""A derivative runs under the autocast state that its `forward` ran under."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from torchrules._torch.eager import autocast_active

#: The device types on which autocast is on, and to which dtype.
State = tuple[tuple[str, torch.dtype], ...]


def state() -> State:
    if not autocast_active():
        return ()
    return tuple(
        [(kind, torch.get_autocast_dtype(kind)) for kind in _kinds() if torch.is_autocast_enabled(kind)]
    )


def under(wanted: State, function: Callable[..., Any]) -> Callable[..., Any]:
    return function if wanted == state() else functools.partial(_run_under, dict(wanted), function)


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
