"""Measurements that stay on their device until one read at the end of a backward pass."""

from typing import Any

import torch

from torchrules._torch.probes import Invisible, is_capturing_stream, readable
from torchrules.diagnostics._record.facts import Reading

#: An evaluation loop could otherwise queue without end.
MOST_PENDING = 200_000


def to_host(scalars: list[torch.Tensor]) -> list[float]:
    """The doctor's only synchronisation with a device."""
    numbers: list[float] = torch.stack(scalars).tolist()
    return numbers


class Meter:
    def __init__(self) -> None:
        self._pending: list[tuple[Reading, tuple[torch.Tensor, ...]]] = []

    def sizes(self, tensors: Any) -> list[Reading]:
        """The largest absolute value of each. Extremes neither overflow nor underflow, as a sum of squares does."""
        with Invisible():
            return [self._queue(tensor, torch.aminmax) for tensor in tensors]

    def fingerprints(self, tensors: Any) -> list[Reading]:
        """Numbers that change when the tensors do, and are zero only for zeros."""
        with Invisible():
            return [self._queue(tensor, _fingerprint) for tensor in tensors]

    def _queue(self, tensor: torch.Tensor | None, measure: Any) -> Reading:
        reading = Reading()
        data = None if tensor is None else readable(tensor)
        if (
            data is not None
            and len(self._pending) < MOST_PENDING
            and (data.is_cpu or not is_capturing_stream())
        ):
            self._pending.append((reading, measure(data)))
        return reading

    def read(self) -> None:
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


def _fingerprint(data: torch.Tensor) -> tuple[torch.Tensor]:
    # Summing rows first keeps the double-precision copy small.
    rows = torch.linalg.vector_norm(data, dim=-1) if data.dim() > 1 else data.abs()
    return (rows.sum(dtype=torch.float32 if data.is_mps else torch.float64),)
