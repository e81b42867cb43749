"""`mutates` and `consumes`: the tensors that a method may overwrite, and when it must work on copies of them."""

import contextlib
import functools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from torchrules._errors import RuleError
from torchrules._rule.primitives.deferred import defer
from torchrules._rule.reading.definition import Definition
from torchrules._rule.reading.slots import Slot, meta_of
from torchrules._rule.record import Record
from torchrules._rule.watching.memory import aliases
from torchrules._rule.watching.run import MethodRun
from torchrules._structures.dtypes import is_inexact
from torchrules._torch import compiler, eager, functorch


def declared(definition: Definition, slots: Sequence[Slot]) -> list[int]:
    """The indices of the tensors in the arguments that `mutates` names."""
    pairs = zip(definition.arguments, slots)
    return [index for name, slot in pairs if name in definition.mutates for index in slot.indices]


def prepare(call: Record, tensors: Sequence[Tensor], inputs: list[Tensor]) -> None:
    """Note what `forward` may change. Where autograd could not follow that, put a copy into `inputs`."""
    varied = set(call.differentiable()).difference(call.frozen())
    is_tracked = functools.partial(eager.is_tracked, grad_enabled=call.grad_enabled)
    # A part of an option that needs a gradient is no state, and cannot be given a new history either.
    call.writable = [at for at in declared(call.definition, call.slots) if at not in call.forbidden]
    call.state = [
        at
        for at in call.writable
        if not (is_tracked(tensors[at]) or (at in varied and is_inexact(tensors[at])))
    ]
    call.copied = [at for at in call.writable if _needs_copy(call, at, tensors, inputs)]
    for at in call.copied:
        inputs[at] = inputs[at].clone()
    if compiler.compiling() and not call.is_transformed and any(map(is_tracked, inputs)):
        # A compiled backward would work from the graph's own input in place of a clone, after that has changed.
        for at in (at for at in call.writable if not inputs[at].requires_grad):
            with compiler.never_recomputed():
                (inputs[at],) = defer(f"{call.name}.forward", _copies, [inputs[at]], [meta_of(inputs[at])])
            call.copied = sorted({*call.copied, at})


def _copies(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]


def _needs_copy(call: Record, at: int, tensors: Sequence[Tensor], inputs: Sequence[Tensor]) -> bool:
    tensor, base = tensors[at], eager.view_base(tensors[at])
    is_shared = any(aliases(tensor, other) for index, other in enumerate(tensors) if index != at)
    if is_shared or tensor.is_conj() or tensor.is_neg():
        return True
    if at in call.state:
        return False
    if call.is_transformed or call.traced or inputs[at] is not tensor:
        return True
    # Torch will refuse to change a leaf, which must then be as it was.
    is_leaf = tensor.requires_grad and (tensor if base is None else base).is_leaf
    return call.grad_enabled and (is_leaf or (base is not None and bool(call.definition.residuals)))


@contextlib.contextmanager
def layouts_kept(run: MethodRun) -> Iterator[None]:
    """Raise if `forward` changes the shape or strides of an argument, where the caller would not get that change."""
    call = run.call
    is_direct = not (call.traced or call.is_transformed or run.method.opaque)
    fixed = [at for at in call.writable if not (is_direct and at in call.state and at not in call.copied)]

    def layouts() -> list[object]:
        tensors = [run.given[at] for at in fixed]
        return [(each.shape, each.stride() if each.layout is torch.strided else ()) for each in tensors]

    before = layouts()
    yield
    for at, old, new in zip(fixed, before, layouts()):
        if old != new:
            raise call.definition.error(
                run.method,
                f"changed the shape or strides of `{run.path_of(at)}`, where it may change only the values.",
                "Give the tensor its final shape before the call.",
            )


def conclude(call: Record, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> None:
    """Tell autograd of the changes that `forward` has made, which torch itself may not have seen."""
    definition, changed = call.definition, dict(call.outcome.changed)
    for index in changed.values():
        if call.differentiated and index in call.kept and index not in call.state:
            path = call.input_paths()[index]
            raise definition.error(
                definition.derivatives[0],
                f"asks for `{path}`, which forward overwrites, so it is unclear which value is meant.",
                f"Ask for `out` to get the new one. For the old one, have forward keep {path}.clone().",
            )
    for index in () if call.traced else {*call.state, *changed.values()}:
        eager.count_change(functorch.raw(inputs[index]))
    # Torch can give a view a new history only by a node that has it as first input and only output.
    call.dirty = {
        at: index
        for at, index in changed.items()
        if not (call.is_transformed or call.traced or at in call.outcome.constants)
        and (
            eager.view_base(inputs[index]) is None
            or (index, len(results)) == (0, 1)
            or not call.differentiated
        )
    }


def write_back(
    call: Record, tensors: Sequence[Tensor], inputs: Sequence[Tensor], outputs: list[Tensor]
) -> None:
    """Bring the caller's tensors up to date, and return each that was changed as itself."""
    changed = {index: at for at, index in call.outcome.changed}
    for index, at in changed.items():
        if not _vmaps_over(outputs[at]) <= _vmaps_over(tensors[index]):
            raise shared_by_examples(call.definition)
        if outputs[at] is not tensors[index]:
            outputs[at] = tensors[index].copy_(outputs[at])
    for index in call.copied:
        if index in call.state and index not in changed:
            tensors[index].copy_(inputs[index])


def _vmaps_over(tensor: Tensor) -> set[int]:
    return {functorch.level_of(layer) for layer in functorch.layers(tensor) if functorch.is_batched(layer)}


def shared_by_examples(definition: Definition) -> RuleError:
    return definition.error(
        definition.forward,
        "changes a tensor in place that is the same for all the examples of a vmap.",
        "Give each example its own, by mapping over that argument too.",
    )


def is_last_use(call: Record, cotangents: Sequence[Tensor | None]) -> bool:
    """Whether a backward pass is about to run the written derivative once, and then free what it was given."""
    is_plain = not (call.traced or call.is_transformed or functorch.depth() or eager.in_dual_level())
    is_written = bool(call.definition.vjp or call.definition.partials)
    is_batched = functorch.any_legacy_batched(cotangents)
    return (
        is_plain and is_written and not (is_batched or torch.is_grad_enabled() or eager.graph_is_retained())
    )


def expendable(call: Record, tensors: Sequence[Tensor | None], places: Sequence[int]) -> list[Tensor | None]:
    """A derivative's tensors, with a copy of each that it consumes and that something else may still need."""
    consumed = call.consumed()
    batched = [
        tensor
        for tensor in tensors
        if tensor is not None
        and (functorch.is_batched_anywhere(tensor) or functorch.is_legacy_batched(tensor))
    ]

    def copy(tensor: Tensor) -> Tensor:
        # It must be batched wherever anything is that may be written into it.
        return sum((other.new_zeros((), dtype=tensor.dtype) for other in batched), tensor.clone())

    return [
        copy(tensor) if tensor is not None and place in consumed and not call.is_last_use else tensor
        for tensor, place in zip(tensors, places)
    ]
