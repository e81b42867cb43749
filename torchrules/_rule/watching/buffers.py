"""Refuse a derivative that reads an outside tensor which no longer holds what its own `forward` read or left there."""

import functools
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.utils.dlpack import from_dlpack

from torchrules._rule.primitives.deferred import refuse_if_any
from torchrules._rule.reading.definition import Method
from torchrules._rule.reading.ops import Op, OpKind, tensors_in
from torchrules._rule.reading.slots import CONSTANT_TYPES, meta_of
from torchrules._rule.record import Record
from torchrules._rule.watching.memory import Checksum, aliases, span_of
from torchrules._rule.watching.overtaken import changed_since_forward
from torchrules._rule.watching.run import MethodRun
from torchrules._torch import eager, functorch, triton_kernels
from torchrules._torch.probes import memory_of, unobserved


class Filled(NamedTuple):
    """A part of a buffer, as `forward` left it."""

    #: A tensor's storage, or a library's device array, of whose use no op tells.
    buffer: Any
    checksum: Checksum


def filled_by(run: MethodRun, written: Sequence[Tensor], allocated: Collection[int]) -> list[Filled]:
    """What `forward` has left in the buffers that a derivative can find.

    Those are the parts that it has `written` to, those that it has `allocated`, by id, and any device array.
    """
    call, definition, reaches = run.call, run.call.definition, run.reaches()
    arrays = [array for reach in reaches for array in reach.device_arrays]
    if not (written or arrays or (allocated and (run.changes or reaches[0].memos))):
        return []
    theirs = definition.reach_of_derivatives(definition.reach(call.brought()), call.brought())
    tensors = [*theirs.tensors, *(each for memo in theirs.memos for each in memo.tensors())]
    parts = [each for each in written if any(aliases(each, other) for other in tensors)]
    parts += [each for each in tensors if id(each) in allocated]
    if not definition.residuals:  # Through a residual, a derivative can find whatever `forward` can.
        shared = {id(array) for each in (theirs, *reaches[1:]) for array in each.device_arrays}
        arrays = [array for array in arrays if id(array) in shared]
    if not (parts or arrays):
        return []
    with functorch.Outside(), unobserved():
        found = [(each.untyped_storage(), each) for each in _joined(list(filter(Checksum.can_cover, parts)))]
        found += [(array, each) for array in arrays if Checksum.can_cover(each := from_dlpack(array))]
    return [Filled(buffer, Checksum(each)) for buffer, each in found]


def _joined(parts: Sequence[Tensor]) -> list[Tensor]:
    """The same elements in few tensors, since a loop may have filled a buffer row by row."""
    joined: list[Tensor] = []
    for part in sorted(parts, key=Tensor.data_ptr):
        last = joined[-1] if joined and aliases(joined[-1], part) and joined[-1].dtype is part.dtype else None
        if (
            last is not None
            and last.is_contiguous()
            and part.is_contiguous()
            and span_of(part).start <= span_of(last).stop
        ):
            size = max(span_of(last).stop, span_of(part).stop) - span_of(last).start
            joined[-1] = last.detach().as_strided((size // last.element_size(),), (1,))
        elif last is None or not last.is_set_to(part):
            joined.append(part)
    return joined


def _overlap(a: range, b: range) -> bool:
    return max(a.start, b.start) < min(a.stop, b.stop)


def memoized_by(run: MethodRun, used: Collection[int]) -> list[Tensor]:
    """Those of the tensors that a method has `used`, by id, which a function under `functools.lru_cache` holds."""
    return [
        each for reach in run.reaches() for memo in reach.memos for each in memo.tensors() if id(each) in used
    ]


def refuse_other_results(run: MethodRun, read: Collection[int]) -> None:
    """Raise if a cache has dropped a tensor of `forward`'s, and given the derivative only others of that shape."""
    now = memoized_by(run, read)
    for then in run.call.outcome.effects.memoized:
        alike = [each for each in now if meta_of(each) == meta_of(then)]
        if alike and not memoized_by(run, [id(then)]):
            with functorch.Outside(), unobserved():
                fault = torch.stack([(each != then).any() for each in alike]).all()
            refusal = functools.partial(changed_since_forward, run.call, run.method, "a cached result")
            refuse_if_any("cached result", fault, refusal, [])


class OutsideTensors:
    """Follows one run of a derivative, and raises if it has used one that has changed.

    A kernel's write is not counted, and a checkpoint writes the same again, so for what `forward` filled values tell.
    """

    def __init__(self, call: Record, method: Method, has_extension: bool) -> None:
        self._refusal, effects = functools.partial(changed_since_forward, call, method), call.outcome.effects
        self._call, self._has_extension = call, has_extension
        #: Those that `forward` only read and that torch has seen change, each with the version that it has now.
        self._read = [(each, now) for each, then in effects.read if (now := eager.version(each)) != then]
        self._filled: Sequence[Filled] = effects.filled
        self._buffers = {id(each.buffer) for each in self._filled}
        self.is_empty = not (self._read or self._filled)
        # The rest know a part by its position in `_filled`.
        #: What each held when this run first came to it.
        self._found: dict[int, Checksum] = {}
        #: Those that ops have written over, and those that foreign code may have read or written.
        self._overwritten: set[int] = set()
        self._exposed: set[int] = set()
        #: Those whose values have reached Python or foreign code that only reads.
        self._escaped: set[int] = set()
        #: For any memory, the parts from whose first contents its values are computed.
        self._sources: weakref.WeakKeyDictionary[UntypedStorage, set[int]] = weakref.WeakKeyDictionary()
        with functorch.Outside(), unobserved():
            hidden = (
                at
                for at, each in enumerate(self._filled)
                if has_extension or not isinstance(each.buffer, UntypedStorage)
            )
            self._exposed.update(self._arrive(list(hidden)))

    def follow(self, op: Op, operands: list[Tensor], run: Callable[[], Any]) -> Any:
        """Run one op."""
        if not self._filled:
            return run()
        with functorch.Outside(), unobserved():
            parts = [self._arrive(self._parts_under(each)) for each in operands]
        versions = eager.versions(operands)
        result = run()
        with functorch.Outside(), unobserved():
            self._see(
                op, operands, parts, [eager.version(t) != old for t, old in zip(operands, versions)], result
            )
        return result

    def _see(
        self, op: Op, operands: list[Tensor], parts: list[set[int]], changed: list[bool], result: Any
    ) -> None:
        targets = {id(each): each for each, is_changed in zip(operands, changed) if is_changed}
        # A target that is passed once, to anything but arithmetic in place, is taken to be written and not read.
        unread = set() if op.updates else set(targets)
        sources: set[int] = set()
        for each, own in reversed(list(zip(operands, parts))):
            if id(each) in unread:
                unread.remove(id(each))
                self._overwritten |= own
            elif op.kind in (OpKind.MEMORY, OpKind.ADDRESS) and op.name != "data":
                (self._escaped if triton_kernels.only_reads(each) else self._exposed).update(own)
                sources |= self._sources_of(each)
            else:
                sources |= own | self._sources_of(each)
        made = [*targets.values(), *tensors_in([result])]
        if not made or self._has_extension:
            self._escaped |= sources
        for tensor in made:
            memory = memory_of(functorch.raw(tensor))
            if memory is not None and (id(tensor) in targets or id(memory) not in self._buffers):
                self._sources[memory] = sources

    def _parts_under(self, tensor: Tensor) -> list[int]:
        """The parts that the tensor overlaps, and that still hold what this run found there."""
        memory = memory_of(tensor := functorch.raw(tensor))
        return [
            at
            for at, (buffer, then) in enumerate(self._filled)
            if buffer is memory
            and at not in self._overwritten
            and at not in self._exposed
            and _overlap(span_of(tensor), span_of(then.tensor))
        ]

    def _arrive(self, parts: list[int]) -> set[int]:
        """Note what these parts hold, if this is the first time. Returns those that have not been freed."""
        for at in parts:
            if at not in self._found and Checksum.can_cover(tensor := self._filled[at].checksum.tensor):
                self._found[at] = Checksum(tensor)
        return self._found.keys() & parts

    def _sources_of(self, tensor: Tensor) -> set[int]:
        memory = memory_of(functorch.raw(tensor))
        return set() if memory is None else self._sources.get(memory, set())

    def finish(self, read: Collection[int], results: list[Tensor]) -> None:
        """`read` has the ids of the tensors that ops have read. One that the derivative changes too is its own."""
        read = {*read, *(id(functorch.raw(each)) for each in results)}
        for tensor, version in self._read:
            if (self._has_extension or id(tensor) in read) and eager.version(tensor) == version:
                raise self._refusal("a tensor")
        with functorch.Outside(), unobserved():
            faults = self._faults(results)
        for at, fault in faults.items():
            refuse_if_any(f"buffer {at}", fault, functools.partial(self._refusal, "a buffer"), [])

    def _faults(self, results: list[Tensor]) -> dict[int, Tensor]:
        used = self._escaped.union(
            *(self._arrive(self._parts_under(r)) | self._sources_of(r) for r in results)
        )
        faults = {
            at: (self._filled[at].checksum.sums != self._found[at].sums).any() for at in used | self._exposed
        }
        for at in self._exposed - used:
            faults[at] &= ~self._is_scratch(at)
        return faults

    def _is_scratch(self, at: int) -> Tensor:
        """Whether foreign code has written to this part.

        Writing the same again leaves no trace. So it also counts if the part still held what the last run with these
        options wrote there, as for the rows of a Jacobian or for zero cotangents.
        """
        found, left = self._found[at], self._call.definition.left_in_buffers
        sums, buffer = found.latest(), self._filled[at].buffer
        was_written = (sums != found.sums).any()
        options = [each.rest for each in self._call.slots if type(each.rest) in CONSTANT_TYPES]
        parts, span = left.setdefault(buffer, {}), span_of(found.tensor)
        last = parts.pop(span, None)
        if last and last[0] == options and last[1].shape == sums.shape:
            was_written |= last[2] & (last[1] == sums).all()
        parts[span] = options, sums, was_written
        if len(parts) > len(self._filled):  # A part's size may follow the batch's.
            del parts[next(iter(parts))]
        return was_written
