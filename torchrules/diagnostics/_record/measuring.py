"""Measurements that stay on their device until one read at the end of a backward pass."""

from typing import Any

import torch

from torchrules._torch.probes import Invisible, is_capturing_stream, readable
from torchrules.diagnostics._record.facts import Measurement

#: An evaluation loop could otherwise queue without end.
MOST_PENDING = 200_000
SAMPLE_SIZE = 256


def to_host(scalars: list[torch.Tensor]) -> list[float]:
    """Read these scalars from their device, in one wait."""
    numbers: list[float] = torch.stack(scalars).tolist()
    return numbers


class Meter:
    """Hands out a `Measurement` for each measurement at once, and fills them all in at `read`."""

    def __init__(self) -> None:
        self._pending: list[tuple[Measurement, tuple[torch.Tensor, ...]]] = []

    def sizes(self, tensors: Any) -> list[Measurement]:
        """The largest absolute value of each tensor, which cannot overflow or underflow as a sum of squares can."""
        with Invisible():
            return [self._queue(tensor, _extremes) for tensor in tensors]

    def fingerprints(self, tensors: Any) -> list[Measurement]:
        """For each tensor, a number that changes when it does and is zero only if it is all zeros."""
        with Invisible():
            return [self._queue(tensor, _fingerprint) for tensor in tensors]

    def changes(self, before: torch.Tensor, after: torch.Tensor) -> Measurement:
        """How many elements differ between two samples."""
        with Invisible():
            return self._queue((before != after.to(before.device)).sum().float(), _itself)

    def distance(self, before: torch.Tensor, after: torch.Tensor) -> Measurement:
        """How far apart two samples are, relative to the larger. Elements that are not finite do not count."""
        with Invisible():
            if before.is_cpu and after.is_cpu and before.dtype is after.dtype and torch.equal(before, after):
                return Measurement(0.0)
            pair = torch.stack([before.float(), after.float().to(before.device)])
            pair = torch.where(pair.isfinite().all(0), pair, 0)
            pair = pair / pair.abs().max().clamp(min=torch.finfo(pair.dtype).tiny)
            return self._queue((pair[0] - pair[1]).norm() / pair.norm(dim=1).max().clamp(min=1), _itself)

    def _queue(self, tensor: torch.Tensor | None, measure: Any) -> Measurement:
        reading = Measurement()
        data = None if tensor is None else readable(tensor)
        if (
            data is not None
            and len(self._pending) < MOST_PENDING
            and (data.is_cpu or not is_capturing_stream())
        ):
            self._pending.append((reading, measure(data)))
        return reading

    def read(self) -> None:
        """Fill in every pending `Measurement`, waiting for the device at most once."""
        if not self._pending or is_capturing_stream():
            return
        pending = self._pending[:]  # Other threads may be adding to it.
        del self._pending[: len(pending)]
        with Invisible():
            scalars = [scalar for _, parts in pending for scalar in parts]
            home = next((scalar.device for scalar in scalars if not scalar.is_cpu), None)
            if home is None:
                numbers = to_host(scalars)
            else:
                fetched = iter(to_host([scalar.to(home) for scalar in scalars if not scalar.is_cpu]))
                numbers = [scalar.item() if scalar.is_cpu else next(fetched) for scalar in scalars]
        position = 0
        for reading, parts in pending:
            reading.size = max(abs(numbers[position]), abs(numbers[position + len(parts) - 1]))
            position += len(parts)

    def clear(self) -> None:
        self._pending = []


def sizes_now(tensors: Any) -> list[Measurement]:
    """The largest absolute value of each tensor, read at once. On a device that is a wait."""
    meter = Meter()
    readings = meter.sizes(tensors)
    meter.read()
    return readings


def _extremes(data: torch.Tensor) -> tuple[torch.Tensor, ...]:
    if data.is_contiguous():
        return tuple(torch.aminmax(data))
    # `aminmax` would copy it, and an expanded mask may be far larger than its memory.
    once = data.as_strided(
        [size if stride else 1 for size, stride in zip(data.shape, data.stride())], data.stride()
    )
    return once.amin(), once.amax()


def _fingerprint(data: torch.Tensor) -> tuple[torch.Tensor]:
    # Summing rows first keeps the double-precision copy small.
    rows = torch.linalg.vector_norm(data, dim=-1) if data.dim() > 1 else data.abs()
    return (rows.sum(dtype=torch.float64 if data.is_cpu or data.is_cuda else torch.float32),)


def _itself(scalar: torch.Tensor) -> tuple[torch.Tensor]:
    return (scalar,)


def layout_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    """What two views of one memory must share for their samples to be the same elements."""
    with Invisible():
        return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()


def sample_of(tensor: torch.Tensor | None) -> torch.Tensor | None:
    """A copy of some evenly spread elements of a tensor. They are the same ones for any tensor of its shape."""
    if tensor is None or tensor.layout is not torch.strided or is_capturing_stream():
        return None
    with Invisible():
        data = readable(tensor, masks_too=True)
        if data is None:
            return None
        stride = data.numel() // SAMPLE_SIZE | 1  # An odd stride does not stay in one column.
        if data.is_contiguous():
            return data.view(-1)[::stride].clone()
        return data.take(torch.arange(0, data.numel(), stride, device=data.device))
