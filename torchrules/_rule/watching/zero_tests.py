"""Find a derivative's tests of a seed with zeros in it. Work that it skips for those has a derivative all the same."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchrules._rule.reading.ops import PIECEWISE_CONSTANT, TESTS_FINITENESS, Op, OpKind, tensors_in
from torchrules._structures.dtypes import is_inexact
from torchrules._torch import eager, functorch
from torchrules._torch.compiler import tracing
from torchrules._torch.probes import Invisible, is_capturing_stream, readable, unobserved


class ZeroTests:
    """Follows the seeds that are being differentiated through one run of a derivative."""

    def __init__(self, seeds: list[Tensor], is_linear: bool) -> None:
        """One that is not meant to be linear may have a kink at zero, as `relu` has."""
        self._seeds, self._is_linear = seeds, is_linear
        #: The ids of what is computed from the seeds, which the watcher holds.
        self._seeded = set(map(id, seeds))
        self._shares: list[float] | None = None

    def see(
        self,
        op: Op,
        operands: list[Tensor],
        func: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Any,
        result: Any,
    ) -> list[Tensor]:
        """The seeds at whose zeros this op, which has just run, may choose another formula."""
        if self._seeded.isdisjoint(map(id, operands)):
            return []
        results = tensors_in((args[0] if op.name == "__setitem__" else result,))
        self._seeded.update(map(id, filter(is_inexact, results)))
        is_test = op.name in PIECEWISE_CONSTANT or not any(map(is_inexact, results))
        if not is_test or op.kind is not OpKind.PLAIN or op.name in TESTS_FINITENESS:
            return []
        self._shares = self._shares or list(map(share_of_zeros, self._seeds))
        found = [seed for seed, share in zip(self._seeds, self._shares) if share == 1]
        if (
            not found
            and any(self._shares)
            and self._is_linear
            and self._singles_out_zeros(func, args, kwargs, result)
        ):
            found = [seed for seed, share in zip(self._seeds, self._shares) if share]
        if found or not any(self._shares):
            self._seeded = set()
        return found

    def _singles_out_zeros(
        self, func: Callable[..., Any], args: Sequence[Any], kwargs: Any, result: Any
    ) -> bool:
        """Whether the test has another result if the least number stands for each zero."""

        def nudged(value: Any) -> Any:
            if id(value) not in self._seeded:
                return value
            return torch.where(value == 0, torch.finfo(value.dtype).tiny, value.detach())

        if any(each.layout is not torch.strided for each in tensors_in(args)):
            return False
        if any(result is each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)):
            return True  # It has written to an operand, and must not again.
        with unobserved():
            other = func(*map(nudged, args), **kwargs)
        if isinstance(result, bool):
            return other is not result
        with Invisible():
            return not all(map(torch.equal, *(map(_bare, tensors_in([each])) for each in (result, other))))


def share_of_zeros(seed: Tensor) -> float:
    """The share of its elements that are zero, or 0 if it has no values. That waits for a device."""
    if tracing() or is_capturing_stream():
        return 0
    with Invisible():
        values = readable(bare := _bare(seed))
        if values is None:
            return eager.is_zero_placeholder(bare)
        return 1 - int(values.count_nonzero()) / values.numel()


def _bare(tensor: Tensor) -> Tensor:
    return functorch.under_legacy_vmap(functorch.raw(tensor))
