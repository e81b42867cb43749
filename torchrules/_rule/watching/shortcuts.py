"""Find where a derivative takes a shortcut for just these values of its seed, such as zeros or a one.

The shortcut has the right value, but autograd would differentiate it in place of the formula around it.
"""

import functools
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
        self.seeds, self._is_linear = seeds, is_linear
        #: The ids of what is computed from the seeds, which the watcher holds.
        self._seeded = set(map(id, seeds))
        self._is_blank: bool | None = None

    def see(
        self,
        op: Op,
        operands: list[Tensor],
        func: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Any,
        result: Any,
    ) -> Tensor | bool:
        """Whether an op that has just run would choose another formula next to these seeds. A graph tells later."""
        if self._seeded.isdisjoint(map(id, operands)):
            return False
        results = tensors_in((args[0] if op.name == "__setitem__" else result,))
        self._seeded.update(map(id, filter(is_inexact, results)))
        is_test = op.name in PIECEWISE_CONSTANT or not any(map(is_inexact, results))
        if not is_test or op.kind is not OpKind.PLAIN or op.name in TESTS_FINITENESS or is_capturing_stream():
            return False
        if self._is_blank is None:
            self._is_blank = any(share_of_zeros(seed) == 1 for seed in self.seeds)
        if any(each is operand for each in results for operand in operands):  # A write cannot run again.
            return self._is_blank
        tested = [each for each in operands if id(each) in self._seeded and each.layout is torch.strided]
        if not (tested and (self._is_blank or self._is_linear)) or (tracing() and not results):
            return False
        with unobserved(), torch.no_grad():
            faults = [self._changes(each, func, args, kwargs, result) for each in tested]
            fault = functools.reduce(torch.logical_or, faults)
        if tracing():
            return fault
        with Invisible():
            return bool(_bare(fault).any())

    def _changes(
        self, tested: Tensor, func: Callable[..., Any], args: Sequence[Any], kwargs: Any, result: Any
    ) -> Tensor:
        """Whether the test has another result next to these values. Next to a seed of zeros is one of ordinary size."""
        info = torch.finfo(tested.dtype)
        without_zeros = torch.where(tested == 0, 1 if self._is_blank else info.tiny, tested)
        above, below, off_zero = (
            _differences(result, func(*[nearby if each is tested else each for each in args], **kwargs))
            for nearby in (tested * (1 + info.eps), tested * (1 - info.eps), without_zeros)
        )
        # Where only one side differs, other than at zero, the test is a threshold and no shortcut.
        return off_zero.any() | (above & below).any()


def _differences(result: Any, other: Any) -> Tensor:
    """Where two results of a test differ; or just whether they do, if they are no two tensors of one shape."""
    own, others = tensors_in([result]), tensors_in([other])
    if not own or own[0].shape != others[0].shape:
        return torch.tensor(bool(own) or result != other, device="cpu")
    return own[0] != others[0]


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
