"""Refuse a derivative that reads an outside tensor which no longer holds what its own `forward` read or left there."""

import functools
import gc
import weakref
from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor, UntypedStorage
from torch.utils.dlpack import from_dlpack

from torchrules._rule.primitives.deferred import refuse_if_any
from torchrules._rule.reading.definition import Method
from torchrules._rule.reading.ops import Op, tensors_in
from torchrules._rule.reading.reach import Reach
from torchrules._rule.record import Record
from torchrules._rule.watching.memory import Checksum, aliases
from torchrules._rule.watching.overtaken import changed_since_forward
from torchrules._rule.watching.run import MethodRun
from torchrules._torch import eager, functorch
from torchrules._torch.probes import memory_of, unobserved

#: These do not read what their first argument held.
_OVERWRITES = ("copy_", "zero_", "fill_", "__setitem__")


def checksums_for(
    run: MethodRun, written: Sequence[Tensor], allocated: Collection[int]
) -> list[tuple[Checksum, bool]]:
    """What `forward` has left in the buffers that a derivative can find; each with whether it is a tensor.

    Those are the parts that it has `written` to, those that it has `allocated`, by id, and any library's device arrays.
    """
    call, definition, reaches = run.call, run.call.definition, run.reaches()
    arrays = [array for reach in reaches for array in reach.device_arrays]
    if not (written or arrays or (allocated and (run.changes or reaches[0].memos))):
        return []
    reach = definition.reach(call.brought())
    reach.of_derivatives = theirs = reach.of_derivatives or Reach(
        [*(method.function for method in definition.derivatives), *call.brought()], definition.homes
    )
    tensors = [*theirs.tensors, *(each for memo in theirs.memos for each in _cached_by(memo.holder))]
    parts = [each for each in written if any(aliases(each, other) for other in tensors)]
    found = [(each, True) for each in (*parts, *(each for each in tensors if id(each) in allocated))]
    if not definition.residuals:  # Through a residual, a derivative can find whatever `forward` can.
        shared = {id(array) for each in (theirs, *reaches[1:]) for array in each.device_arrays}
        arrays = [array for array in arrays if id(array) in shared]
    with functorch.Outside(), unobserved():
        found += [(from_dlpack(array), False) for array in arrays]
        covered = [(each, is_tensor) for each, is_tensor in found if Checksum.can_cover(each)]
        distinct = {(each.data_ptr(), each.shape, each.stride()): (each, kind) for each, kind in covered}
    return [(Checksum(each), is_tensor) for each, is_tensor in distinct.values()]


def _cached_by(memo: Any) -> list[Tensor]:
    """The tensors that a function under `functools.lru_cache` holds."""
    parts = gc.get_referents(memo)
    return tensors_in([*parts, *(each for part in parts if type(part) is dict for each in part.values())])


class OutsideTensors:
    """Follows one run of a derivative, and raises if it has used one that has changed."""

    def __init__(self, call: Record, method: Method) -> None:
        self._refusal, effects = functools.partial(changed_since_forward, call, method), call.outcome.effects
        #: Those that `forward` only read and that torch has seen change, each with the version that it has now.
        self._read = [(each, now) for each, then in effects.read if (now := eager.version(each)) != then]
        #: A kernel's write is not counted, and a checkpoint writes the same again, so values tell for the others.
        self._filled = [
            (then, Checksum(then.tensor), eager.version(then.tensor), is_tensor)
            for then, is_tensor in effects.filled
        ]
        self.is_empty = not (self._read or self._filled)
        #: For the memory of each of those, whether an op has been given it.
        self._buffers = dict.fromkeys(_memories([then.tensor for then, _ in effects.filled]), False)
        #: For any memory, the buffers from whose first contents its values are computed.
        self._sources = weakref.WeakKeyDictionary({each: frozenset([each]) for each in self._buffers})

    def see(self, op: Op, operands: list[Tensor], args: Sequence[Any], kwargs: Any, result: Any) -> None:
        if not self._buffers:
            return
        self._buffers.update((each, True) for each in _memories(operands) if each in self._buffers)
        targets = tensors_in([kwargs.get("out"), *args[: op.name in _OVERWRITES]])
        others = [*args[op.name in _OVERWRITES :], *(value for key, value in kwargs.items() if key != "out")]
        sources = self._sources_of(tensors_in(others) if targets else operands)
        self._sources.update(dict.fromkeys(_memories(targets or tensors_in([result])), sources))

    def _sources_of(self, tensors: Sequence[Tensor]) -> frozenset[UntypedStorage]:
        return frozenset().union(*(self._sources.get(each, ()) for each in _memories(tensors)))

    def finish(self, read: Collection[int], results: list[Tensor], is_blind: bool) -> None:
        """`read` has the ids of the tensors that ops have read. One that the derivative changes too is its own."""
        for tensor, version in self._read:
            if (is_blind or id(tensor) in read) and eager.version(tensor) == version:
                raise self._refusal("a tensor")
        used = self._sources_of(results)
        for at, (then, start, version, is_tensor) in enumerate(self._filled):
            memory, is_counted = (
                next(iter(_memories([then.tensor])), None),
                eager.version(then.tensor) != version,
            )
            may_be_read = is_blind or not is_tensor or memory not in self._buffers or self._buffers[memory]
            if memory in used if is_counted else may_be_read:
                with functorch.Outside(), unobserved():
                    fault = (then.sums != start.sums).any()
                    fault = fault if is_counted else fault & ~start.differences().any()
                refuse_if_any(f"buffer {at}", fault, functools.partial(self._refusal, "a buffer"), [])


def _memories(tensors: Sequence[Tensor]) -> list[UntypedStorage]:
    with unobserved():
        found = [memory_of(functorch.raw(each)) for each in tensors]
    return [each for each in found if each is not None]
