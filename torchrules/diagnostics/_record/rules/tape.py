"""Records the torch ops of one call, so that they can run again at other inputs without any of the user's code."""

import numbers
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrules._rule.watching import draws
from torchrules._torch.autograd_graph import custom_op_name
from torchrules._torch.op_mode import stand_in
from torchrules._torch.probes import Invisible, memory_of
from torchrules._torch.replays import HigherOrderOperator
from torchrules._words import word_set
from torchrules.diagnostics._record import op_kinds as kinds
from torchrules.diagnostics._record.rules.comparison import is_float, widen
from torchrules.diagnostics._record.tracing.operands import Operands
from torchrules.diagnostics._record.weak_table import WeakTable

MOST_OPS = 5_000

LEAVES_TORCH = "it leaves torch's ops"
TOO_LARGE = "its calls are too large to keep"

#: Ops that change only the precision or the device, which a replay chooses for itself.
_CASTS = word_set("float half bfloat16 double to type type_as cpu cuda")
#: Ops whose result is an integer that stays the same at nearby inputs.
_ROUNDINGS = word_set("__int__ __index__")
#: Ops that do nothing to values.
_BOOKKEEPING = word_set("requires_grad_ requires_grad= detach_ record_stream")
_PLAIN = (
    numbers.Number,
    str,
    range,
    type(None),
    type(...),
    torch.dtype,
    torch.device,
    torch.layout,
    torch.memory_format,
)


class _Unreplayable(Exception):
    pass


class _TapeSlot(NamedTuple):
    """The number of a tensor on the tape."""

    number: int


class _TapedOp(NamedTuple):
    relay: Callable[..., Any]
    func: Any
    args: Any
    kwargs: Any
    results: list[int]
    is_cast: bool = False


class Tape:
    """The ops of one call, with copies of the constants that they read.

    `varied` are the inputs that a replay may change. `may_read` says whether a tensor that is no input, and
    that no op made, is independent of them. The copies may take `room` bytes.
    """

    def __init__(
        self,
        inputs: Sequence[Tensor],
        varied: Sequence[Tensor],
        may_read: Callable[[Tensor], bool],
        room: int,
    ) -> None:
        #: Why it cannot be replayed, if it cannot.
        self.refusal: str | None = None
        #: The coarsest precision that an op computed in.
        self.eps = 0.0
        self.bytes = 0
        self.has_drawn = False
        #: The positions of the inputs that some op used.
        self.read: set[int] = set()
        #: Once it is closed: the tensors that it made from the varied inputs, for as long as they live.
        self.intermediates: WeakTable[int] = WeakTable()
        self._may_read: Callable[[Tensor], bool] | None = may_read
        self._room = room
        self._steps: list[_TapedOp] = []
        self._constants: dict[int, Tensor] = {}
        self._results: list[int | None] = []
        self._slots: WeakTable[int] = WeakTable()
        self._inputs = self._size = len(inputs)
        for number, tensor in reversed(list(enumerate(inputs))):
            self._slots.set(tensor, number)
        #: The memory whose values depend on the varied inputs. Going by memory covers views and writes in place.
        self._varied: WeakTable[bool] = WeakTable()
        for tensor in varied:
            self._varied.set(memory_of(tensor), True)

    def watch(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], caller: FrameType) -> Any:
        """Record an op that is about to run, as an `OpWatcher`."""
        name = kinds.name_of(func)
        if (
            self.refusal
            or name in _BOOKKEEPING
            or (name in kinds.IGNORED and name != "data_ptr")
            or name in kinds.PRINTS
        ):
            return None
        operands = Operands((*kinds.whose_values_matter(name, args), *kwargs.values())).tensors
        try:
            if len(self._steps) > MOST_OPS:
                raise _Unreplayable(TOO_LARGE)
            if not _is_torchs(func):
                raise _Unreplayable(LEAVES_TORCH)
            step = _TapedOp(stand_in(caller), func, self._template(args), self._template(kwargs), [])
        except _Unreplayable as refusal:
            self.refusal = str(refusal)
            return None
        generators = draws.sources_for(operands, kwargs)
        states = draws.states(generators)

        def finish(result: Any) -> None:
            try:
                self.has_drawn |= (is_random := draws.states(generators) != states)
                self._record(name, step, operands, result, is_random)
            except _Unreplayable as refusal:
                self.refusal = str(refusal)

        return finish

    def close(self, results: Sequence[Any]) -> None:
        """End the recording. `results` are what the call returned, and so what `play` will."""
        self._results = [self._slots.get(each) if isinstance(each, Tensor) else None for each in results]
        for at, tensor in enumerate(results):
            if isinstance(tensor, Tensor) and self._results[at] is None:
                # Autograd returns a view in place of an input that is returned as it is.
                same = (slot for each, slot in self._slots.items() if _is_same(each, tensor))
                self._results[at] = next(same, None)
                if self._results[at] is None:
                    self.refusal = self.refusal or LEAVES_TORCH
        self.read.update(slot for slot in self._results if slot is not None and slot < self._inputs)
        for tensor, slot in self._slots.items():
            if slot >= self._inputs and slot not in self._constants and self._varied.get(memory_of(tensor)):
                self.intermediates.set(tensor, slot)
        self._slots.clear()
        self._varied.clear()
        self._may_read = None

    def play(self, inputs: Sequence[Tensor], *, wide: bool, wanted: Sequence[int | None] = ()) -> list[Any]:
        """Run the ops on the CPU at these inputs, which they may overwrite. Return the results or `wanted` slots."""
        last_uses = {
            slot: at for at, step in enumerate(self._steps) for slot in _slots_in((step.args, step.kwargs))
        }
        values, wanted = dict(enumerate(inputs)), wanted or self._results

        def fill(item: Any) -> Any:
            if isinstance(item, torch.device):
                return torch.device("cpu")
            if not isinstance(item, _TapeSlot):
                return _WIDER.get(item, item) if wide and isinstance(item, torch.dtype) else item
            if item.number not in values:
                constant = self._constants[item.number].to("cpu", copy=True)
                values[item.number] = widen(constant) if wide else constant
            return values[item.number]

        for at, step in enumerate(self._steps):
            args, kwargs = _map(fill, step.args), _map(fill, step.kwargs)
            kwargs.update({"device": "cpu"} if "device" in kwargs else {})
            if wide and step.is_cast:
                results = [args[0] if step.results == [step.args[0].number] else args[0].clone()]
            else:
                results = Operands((step.relay(step.func, args, kwargs),)).tensors
            values.update(zip(step.results, map(widen, results) if wide else results, strict=True))
            for slot in (*_slots_in((step.args, step.kwargs)), *step.results):
                if last_uses.get(slot, at) <= at and slot not in wanted:
                    values.pop(slot, None)
        return [None if slot is None else fill(_TapeSlot(slot)) for slot in wanted]

    def _record(self, name: str, step: _TapedOp, operands: list[Tensor], result: Any, drew: bool) -> None:
        """Add an op that has run, and give each of its outputs a slot."""
        outputs = Operands((result,)).tensors
        varied = [each for each in operands if self._varied.get(memory_of(each))]
        self.read.update(
            slot for each in operands if (slot := self._slots.get(each)) is not None and slot < self._inputs
        )
        if not outputs and result is not None:
            is_steady = isinstance(result, bool | str) or name in _ROUNDINGS
            if not is_steady and any(map(is_float, varied)):
                raise _Unreplayable(LEAVES_TORCH)
            return
        if drew:
            step = self._as_constant(name, step, varied, outputs)
        elif name in _CASTS and all(map(is_float, (*operands[:1], *outputs))):
            step = step._replace(is_cast=True)
        for output in outputs:
            if memory_of(output) is None:
                raise _Unreplayable(LEAVES_TORCH)
            if self._slots.get(output) is None:
                self._slots.set(output, self._new_slot())
            step.results.append(self._slots.get(output) or 0)
            self.eps = max(self.eps, torch.finfo(output.dtype).eps if is_float(output) else 0)
        if varied:
            for tensor in outputs or operands[:1]:
                self._varied.set(memory_of(tensor), True)
        self._steps.append(step)

    def _as_constant(
        self, name: str, step: _TapedOp, varied: list[Tensor], outputs: list[Tensor]
    ) -> _TapedOp:
        """Turn a random op into one that gives the recorded draw in every replay."""
        if len(outputs) != 1:
            raise _Unreplayable("it draws random numbers")
        (output,) = outputs
        is_in_place = (slot := self._slots.get(output)) is not None
        if not varied:
            drawn = self._constant(output)
            return step._replace(
                func=Tensor.copy_ if is_in_place else Tensor.clone,
                args=(*([_TapeSlot(slot)] if slot is not None else []), drawn),
                kwargs={},
            )
        if is_in_place or not name.startswith("dropout"):
            raise _Unreplayable("it draws random numbers that depend on its inputs")
        with Invisible():
            factor = (output / varied[0]).nan_to_num(0)
        return step._replace(
            func=torch.mul, args=(self._template(varied[0]), self._constant(factor)), kwargs={}
        )

    def _template(self, arguments: Any) -> Any:
        return _map(self._reference, arguments)

    def _reference(self, item: Any) -> Any:
        """What stands for an op's argument on the tape: a slot for a tensor, or else a plain value."""
        if isinstance(item, Tensor):
            if (slot := self._slots.get(item)) is not None:
                return _TapeSlot(slot)
            if (
                memory_of(item) is None
                or self._varied.get(memory_of(item))
                or not (self._may_read and self._may_read(item))
            ):
                raise _Unreplayable(LEAVES_TORCH)
            constant = self._constant(item)
            self._slots.set(item, constant.number)
            return constant
        if type(item).__module__ == "numpy":
            return item.copy()
        if isinstance(item, (*_PLAIN, torch.Generator, type(torch.FloatTensor))):
            return item
        raise _Unreplayable(LEAVES_TORCH)

    def _constant(self, tensor: Tensor) -> _TapeSlot:
        self.bytes += size_of(tensor)
        if self.bytes > self._room:
            raise _Unreplayable(TOO_LARGE)
        slot = self._new_slot()
        with Invisible():
            self._constants[slot] = tensor.detach().clone()
        return _TapeSlot(slot)

    def _new_slot(self) -> int:
        self._size += 1
        return self._size - 1


_WIDER = dict.fromkeys((torch.float16, torch.bfloat16, torch.float32), torch.float64) | {
    torch.complex64: torch.complex128
}


def size_of(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def _is_torchs(func: Any) -> bool:
    """Whether an op is torch's own and safe to replay. A custom op is the user's code, and a collective would wait."""
    module = getattr(func, "__module__", None) or "torch"
    is_own = module.partition(".")[0] == "torch" and not module.startswith("torch.distributed")
    return is_own and custom_op_name(func) is None and not isinstance(func, HigherOrderOperator)


def _is_same(first: Tensor, second: Tensor) -> bool:
    is_dense = memory_of(first) is not None and memory_of(second) is not None
    return is_dense and first.dtype == second.dtype and first.is_set_to(second)


def _map(function: Callable[[Any], Any], item: Any) -> Any:
    if isinstance(item, _TapeSlot | torch.Size):
        return function(item) if isinstance(item, _TapeSlot) else item
    if isinstance(item, list | tuple):
        return (list if isinstance(item, list) else tuple)(_map(function, each) for each in item)
    if isinstance(item, dict):
        return {key: _map(function, each) for key, each in item.items()}
    if isinstance(item, slice):
        return slice(*(_map(function, each) for each in (item.start, item.stop, item.step)))
    return function(item)


def _slots_in(template: Any) -> list[int]:
    found: list[Any] = []
    _map(found.append, template)
    return [each.number for each in found if isinstance(each, _TapeSlot)]
