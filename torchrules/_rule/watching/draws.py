"""Seeing random draws, by the states of the generators."""

import ctypes
import pickle
import random
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torchrules._rule.reading.places import Generator, Place
from torchrules._torch import functorch
from torchrules._torch.probes import is_capturing_stream, unobserved

#: A torch generator; a device, for its default one; or one of Python's or NumPy's.
Source = Any


def sources_for(tensors: Iterable[Tensor | None], kwargs: Mapping[str, Any]) -> list[Source]:
    """The torch generators that an op on these tensors may draw from."""
    if isinstance(kwargs.get("generator"), torch.Generator):
        return [kwargs["generator"]]
    devices = {tensor.device for tensor in tensors if tensor is not None}
    devices.add(torch.device(kwargs.get("device") or torch.get_default_device()))
    has_state = [d for d in devices if d.type not in ("cpu", "meta") and not is_capturing_stream()]
    return [torch.default_generator, *has_state]


def states(sources: Sequence[Source]) -> list[bytes]:
    with functorch.Outside(), unobserved():
        return [_state(source) for source in sources]


def _state(source: Source) -> bytes:
    if isinstance(source, torch.device):
        state = torch.get_device_module(source).get_rng_state(source)
    elif isinstance(source, torch.Generator):
        state = source.get_state()
    else:
        return pickle.dumps(Generator(source, source).read())
    return ctypes.string_at(state.data_ptr(), state.nbytes)


class RandomState:
    """The state of torch's, Python's and NumPy's global generators. Restoring it makes a draw repeat itself."""

    def __init__(self) -> None:
        self._cpu = torch.get_rng_state()
        self._devices = {
            device: torch.get_device_module(device).get_rng_state(device) for device in _accelerators()
        }
        modules = [random.random.__self__, *([sys.modules["numpy"].random] if "numpy" in sys.modules else [])]  # type: ignore[attr-defined]
        self._others: list[tuple[Place, Any]] = [(p := Generator(m, m), p.read()) for m in modules]

    def restore(self) -> None:
        torch.set_rng_state(self._cpu)
        for device, drawn in self._devices.items():
            torch.get_device_module(device).set_rng_state(drawn, device)
        for place, state in self._others:
            place.write(state)


def _accelerators() -> list[torch.device]:
    """The accelerators that are in use. Asking an unused one for its state would start it."""
    kind = torch.accelerator.current_accelerator()
    backend = None if kind is None else torch.get_device_module(kind)
    if kind is None or backend is None or not getattr(backend, "is_initialized", backend.is_available)():
        return []
    return [torch.device(kind.type, index) for index in range(backend.device_count())]
