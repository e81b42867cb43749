"""Seeing the ops inside torch's composites, whether those are written in Python or in C++."""

import functools
import sys
import types
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from torchrules._interop.ops.spellings import dispatches, name_of, spellings_of
from torchrules._rule import autocast
from torchrules._rule.reading.ops import tensors_in
from torchrules._structures.dtypes import is_inexact
from torchrules._torch import dispatcher, functorch, op_schemas
from torchrules._torch.anatomy import with_globals
from torchrules._torch.compiler import example_size


def _see_through(module: types.ModuleType, functions: Iterable[Any] = ()) -> dict[Any, Any]:
    """Copies of the module's functions, or of these, that go straight to their body, where a mode sees the ops."""
    checks = [name for name in vars(module) if name.startswith("has_torch_function")]
    namespace = {**vars(module), **dict.fromkeys(checks, _never)}
    own = (each for each in functions or vars(module).values() if dispatches(each))
    return {each: with_globals(each, namespace) for each in own if each.__globals__ is vars(module)}


def _never(*args: object) -> bool:
    return False


#: Torch hides a Python composite, such as attention or `normalize`, from the mode that handles it.
TRANSPARENT = {
    **_see_through(functional),
    **_see_through(torch.functional),
    **_see_through(
        sys.modules[Tensor.norm.__module__], [getattr(Tensor, name, None) for name in vars(torch.functional)]
    ),
}


class _Value(NamedTuple):
    """A tensor in an expansion: the call's own are numbered first, and then each step's results."""

    number: int


class _Blank(NamedTuple):
    """All that a composite can learn of a tensor without reading it."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool


class _Step(NamedTuple):
    op: Any
    args: Any
    kwargs: Any
    #: The numbers of its results.
    numbers: list[int]
    #: Whether it is inside an op whose arguments autocast has cast, where autocast is off.
    is_cast: bool


def _without_writes_to_temporaries(steps: list[_Step]) -> list[_Step]:
    """The steps, in which an op makes a new tensor in place of changing one that nothing else knows.

    Under vmap a temporary may lack a batch dimension that what is added to it has.
    """
    temporaries: set[_Value] = set()
    found = []
    for step in steps:
        target = step.args[0] if step.args else None
        pure = type(target) is _Value and target in temporaries and op_schemas.out_of_place(step.op)
        _mapped((step.args, step.kwargs), temporaries.discard)
        if pure or (op_schemas.is_operator(step.op) and op_schemas.gives_new_tensors(step.op)):
            temporaries.update(map(_Value, step.numbers))
        found.append(step._replace(op=functools.partial(_in_its_dtype, pure)) if pure else step)
    return found


def _in_its_dtype(op: Any, target: Tensor, *args: Any, **kwargs: Any) -> Any:
    return op(target, *args, **kwargs).to(target.dtype)


@dataclass
class Expansion:
    """One call of a C++ composite, as the ops that it is made of. Only what leads to an overridden op is opened."""

    steps: list[_Step]
    result: Any

    @functools.cached_property
    def _steps_under_vmap(self) -> list[_Step]:
        return _without_writes_to_temporaries(self.steps)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        given = tensors_in([*args, *kwargs.values()])
        values = dict(enumerate(given))
        for size in (size for tensor in given for size in tensor.shape):
            int(size)  # The steps hold these sizes, so a tracer must hold them too.

        def real(value: Any) -> Any:
            is_meta = isinstance(value, torch.device) and value.type == "meta"
            return values[value.number] if type(value) is _Value else given[0].device if is_meta else value

        for step in self._steps_under_vmap if functorch.open_vmaps() else self.steps:
            op = autocast.under((), step.op) if step.is_cast else step.op
            result = op(*_mapped(step.args, real), **_mapped(step.kwargs, real))
            values.update(zip(step.numbers, tensors_in([result])))
        return _mapped(self.result, real)


@functools.lru_cache(maxsize=4096)
def is_composite(func: Any) -> bool:
    """Whether some call of it may compute by other ops. A view computes nothing."""
    packet = (
        op_schemas.packet_of(func) if op_schemas.is_operator(func) else op_schemas.aten_packet(name_of(func))
    )
    overloads = op_schemas.overloads(packet) if packet is not None else []
    return not any(op.is_view for op in overloads) and any(map(dispatcher.is_composite, overloads))


def expand(ops: tuple[Any, ...], func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Expansion | None:
    """The call's expansion, if one of `ops` is inside it. Raises `NotImplementedError` if that cannot be told."""
    tensors = tensors_in([*args, *kwargs.values()])
    if not any(map(is_inexact, tensors)):
        return None
    casting = next((pair for pair in autocast.state() if pair[0] == tensors[0].device.type), None)
    try:
        return _expand_blanks(
            ops, casting, func, *_mapped((args, tuple(kwargs.items())), _blank, lists=_FrozenList)
        )
    except Exception:  # It may read a tensor of sizes, as a recurrent layer does of a packed sequence.
        try:
            kept = _mapped(
                (args, tuple(kwargs.items())),
                lambda v: v if _holds_sizes(v) else _blank(v),
                lists=_FrozenList,
            )
            return _expand_blanks.__wrapped__(ops, casting, func, *kept)
        except Exception as error:
            raise NotImplementedError from error


class _FrozenList(tuple[Any, ...]):
    """A list, as part of a key."""


def _holds_sizes(value: Any) -> bool:
    return type(value) is Tensor and value.dtype is torch.int64 and value.is_cpu and value.dim() == 1


def _blank(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return example_size(value) if isinstance(value, torch.SymInt) else value
    shape, strides = (tuple(map(example_size, sizes)) for sizes in (value.shape, value.stride()))
    return _Blank(shape, strides, value.dtype, functorch.requires_grad_anywhere(value))


@functools.lru_cache(maxsize=4096, typed=True)
def _expand_blanks(
    ops: tuple[Any, ...], casting: tuple[str, torch.dtype] | None, func: Any, args: Any, kwargs: Any
) -> Expansion | None:
    """Run the call on meta tensors, for which torch picks no fused kernel. `casting` is autocast's state."""
    steps: list[_Step] = []
    held: list[Tensor] = []
    numbers: dict[int, int] = {}

    def numbered(tensor: Tensor) -> int:
        numbers[id(tensor)] = len(held)
        held.append(tensor)
        return len(held) - 1

    def made(value: Any) -> Any:
        if type(value) is _Blank:
            blank = torch.empty_strided(value.shape, value.strides, dtype=value.dtype, device="meta")
            value = blank.requires_grad_(value.requires_grad)
        if isinstance(value, Tensor):
            numbered(value)
        return value

    def named(value: Any) -> Any:
        return (
            _Value(numbers[id(value)])
            if isinstance(value, Tensor) and (value.is_meta or id(value) in numbers)
            else value
        )

    def is_wanted(op: Any) -> bool:
        return any(op in spellings_of(each) for each in ops)

    def record(is_cast: bool, op: Any, own_args: Sequence[Any], own_kwargs: dict[str, Any]) -> Any:
        start, step = len(steps), _Step(op, _mapped(own_args, named), _mapped(own_kwargs, named), [], is_cast)
        if (
            casting
            and not is_cast
            and (call := dispatcher.as_autocast_passes(op, own_args, own_kwargs, *casting))
        ):
            given, (op, own_args, own_kwargs), is_cast = (
                tensors_in([*own_args, *own_kwargs.values()]),
                call,
                True,
            )
            for old, new in zip(given, tensors_in([*own_args, *own_kwargs.values()])):
                if new is not old:
                    steps.append(_Step(Tensor.to, (named(old), new.dtype), {}, [numbered(new)], True))
        inside = None if is_wanted(op) or op.is_view else dispatcher.inside_of(op)
        if inside is None:
            result = op(*own_args, **own_kwargs)
        else:
            with dispatcher.Dispatched(functools.partial(record, is_cast)):
                result = inside(*own_args, **own_kwargs)
            if any(is_wanted(each.op) for each in steps[start:]):
                return result
        steps[start:] = [step._replace(numbers=[numbered(tensor) for tensor in tensors_in([result])])]
        return result

    with functorch.Outside(), dispatcher.composites_whole():
        args, kwargs = _mapped((args, kwargs), made, lists=list)
        with dispatcher.Dispatched(functools.partial(record, False)):
            result = func(*args, **dict(kwargs))
    # An op that is nothing but another, as `square` is `pow`, counts as an op of its own.
    is_inside = sum(step.op is not Tensor.to for step in steps) > 1 and any(
        is_wanted(step.op) for step in steps
    )
    return Expansion(steps, _mapped(result, named)) if is_inside else None


def _mapped(value: Any, change: Callable[[Any], Any], lists: Any = list) -> Any:
    if type(value) is dict:
        return {key: _mapped(item, change, lists) for key, item in value.items()}
    if type(value) in (list, _FrozenList):
        return lists(_mapped(item, change, lists) for item in value)
    if isinstance(value, tuple) and type(value) not in (_Value, _Blank, torch.Size):
        return type(value)([_mapped(item, change, lists) for item in value])
    return change(value)
