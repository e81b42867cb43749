"""Find where a derivative takes a shortcut for just these values of its seed, such as zeros or a one.

The shortcut has the right value, but autograd would differentiate it in place of the formula around it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchrules._rule.reading.ops import PIECEWISE_CONSTANT, TESTS_FINITENESS, Op, OpKind, tensors_in
from torchrules._structures.dtypes import is_inexact
from torchrules._torch import eager, functorch
from torchrules._torch.compiler import tracing
from torchrules._torch.probes import Invisible, is_capturing_stream, readable, unobserved


class Shortcuts:
    """Follows the seeds that are being differentiated through one run, and repeats its tests of them."""

    def __init__(self, seeds: list[Tensor], is_linear: bool) -> None:
        """One that is not meant to be linear may have kinks, as `relu` has."""
        self._seeds, self._is_linear = seeds, is_linear
        #: The ids of what is computed from the seeds, which the watcher holds.
        self._seeded = set(map(id, seeds))
        self._blank: list[Tensor] | None = None

    def see(
        self,
        op: Op,
        operands: list[Tensor],
        func: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Any,
        result: Any,
    ) -> list[Tensor]:
        """The seeds for whose neighbours this op, which has just run, would choose another formula."""
        if self._seeded.isdisjoint(map(id, operands)):
            return []
        results = tensors_in((args[0] if op.name == "__setitem__" else result,))
        self._seeded.update(map(id, filter(is_inexact, results)))
        is_test = op.name in PIECEWISE_CONSTANT or not any(map(is_inexact, results))
        if not is_test or op.kind is not OpKind.PLAIN or op.name in TESTS_FINITENESS or not _has_values():
            return []
        if self._blank is None:
            self._blank = [seed for seed in self._seeds if share_of_zeros(seed) == 1]
        if not (self._blank or self._is_linear):
            return []
        is_write = any(each is operand for each in results for operand in operands)
        tested = [each for each in operands if id(each) in self._seeded and each.layout is torch.strided]
        if is_write:  # It cannot run again.
            found = self._blank
        elif any(self._changes(each, func, args, kwargs, result) for each in tested):
            found = self._blank or self._seeds
        else:
            found = []
        self._seeded = set() if found else self._seeded
        return found

    def _changes(
        self, tested: Tensor, func: Callable[..., Any], args: Sequence[Any], kwargs: Any, result: Any
    ) -> bool:
        """Whether the test has another result next to these values. Next to a seed of zeros is one of ordinary size."""
        info = torch.finfo(tested.dtype)
        with unobserved():
            value = tested.detach()
            is_zero, least = value == 0, 1 if self._blank else info.tiny
            # Where only one side differs, other than at zero, the test is a threshold and no shortcut.
            above, below, off_zero = (
                _differences(result, func(*[nearby if each is tested else each for each in args], **kwargs))
                for nearby in (
                    value * (1 + info.eps),
                    value * (1 - info.eps),
                    value.masked_fill(is_zero, least),
                )
            )
        with Invisible():
            return bool(off_zero.any() or (above & below).any())


def _differences(result: Any, other: Any) -> Tensor:
    """Where two results of a test differ; or just whether they do, if they have no one shape."""
    own, others = (list(map(_bare, tensors_in([each]))) for each in (result, other))
    with Invisible():
        if len(own) == 1 and own[0].shape == others[0].shape:
            return own[0] != others[0]
        return torch.tensor(not all(map(torch.equal, own, others)) if own else result != other)


def share_of_zeros(seed: Tensor) -> float:
    """The share of its elements that are zero, or 0 if it has no values. That waits for a device."""
    if not _has_values():
        return 0
    with Invisible():
        values = readable(bare := _bare(seed))
        if values is None:
            return eager.is_zero_placeholder(bare)
        return 1 - int(values.count_nonzero()) / values.numel()


def _has_values() -> bool:
    return not (tracing() or is_capturing_stream())


def _bare(tensor: Tensor) -> Tensor:
    return functorch.under_legacy_vmap(functorch.raw(tensor))
