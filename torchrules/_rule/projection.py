"""Read what a derivative returned, and fit it to the inputs or outputs that it belongs to."""

import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchrules._errors import RuleError
from torchrules._rule.reading.definition import Method
from torchrules._rule.reading.slots import Meta, Slot, describe
from torchrules._rule.record import Record
from torchrules._torch.functorch import is_legacy_batched, raw
from torchrules._words import listing

_NUMBERS = (int, float, complex, torch.SymInt, torch.SymFloat)


def for_each_input(call: Record, method: Method, returned: Any, needs: Sequence[bool]) -> list[Any]:
    """A tensor or a number for each input tensor that `needs` one, and `None` for the others."""
    definition, names = call.definition, call.definition.inputs
    if len(names) == len(needs) == 1 and call.slots[0].kind == "tensor" and isinstance(returned, Tensor):
        return [returned if needs[0] else None]
    if len(names) == 1 and (call.slots[0].kind != "tensor" or not isinstance(returned, (dict, tuple, list))):
        is_named = call.slots[0].kind == "tuple" and isinstance(returned, dict) and names[0] in returned
        values = [returned[names[0]] if is_named else returned]
    elif isinstance(returned, dict):
        for key in returned.keys() - names:
            raise definition.mistake(
                method, f"returned a key {key!r}, which is no input.", f"The inputs are {listing(names)}."
            )
        values = [returned.get(name) for name in names]
    elif isinstance(returned, (tuple, list)) and len(returned) == len(names):
        values = list(returned)
    else:
        form = (
            "the bare value"
            if len(names) == 1
            else f"a tuple of {len(names)} in that order, or a dict by name"
        )
        raise definition.mistake(
            method,
            f"returned {describe(returned)}, but forward has {len(names)} input{'s' * (len(names) > 1)}: "
            f"{listing(names)}.",
            f"Return {form}.{' Options get nothing.' * bool(definition.options)}",
        )
    found: list[Any] = [None] * len(needs)
    for name, slot, value in zip(names, call.seen_slots, values):
        if not any(needs[slot.start : slot.stop]):
            continue
        for index, leaf in enumerate(_read(call, method, slot, value, name), slot.start):
            if not needs[index] or (leaf is None and (definition.is_converted or index in call.outcome.idle)):
                continue
            if leaf is None:
                raise definition.mistake(
                    method,
                    f"returned None for `{call.input_paths()[index]}`, which needs a gradient.",
                    f'Return its gradient, return 0 if it is zero, or add "{name}" to {call.name}.nondifferentiable.',
                )
            if type(leaf).__module__ == "numpy" and isinstance(leaf, numbers.Number):
                leaf = leaf.item()  # type: ignore[attr-defined]
            if not isinstance(leaf, Tensor) and not isinstance(leaf, _NUMBERS):
                raise _not_a_tensor(call, method, leaf, call.input_paths()[index])
            found[index] = leaf
    return found


def gradient_for(call: Record, method: Method, value: Any, index: int) -> Tensor:
    """The gradient of one input: `value` summed over broadcast dimensions, and in that input's dtype."""
    meta = call.input_metas[index]
    if not isinstance(value, Tensor):
        if value != 0:
            raise _not_a_tensor(call, method, value, call.input_paths()[index])
        return meta.zeros()
    if not is_same_shape(value.shape, meta.shape):
        if not _was_broadcast(call, index, value.shape):
            raise call.definition.mistake(
                method,
                f"returned shape {tuple(value.shape)} for `{call.input_paths()[index]}`, "
                f"which has shape {tuple(meta.shape)}.",
                "Return the input's shape, or the shape that it was broadcast to.",
            )
        value = value.sum_to_size(meta.shape)
    return cast_like(value, meta)


def partial_for(call: Record, method: Method, value: Any, index: int) -> Any:
    """The partial derivative for one input, after checking that it broadcasts to the output."""
    shape = call.result_metas[0].shape
    if isinstance(value, Tensor) and not expands(value.shape, shape):
        raise call.definition.mistake(
            method,
            f"returned shape {tuple(value.shape)} for `{call.input_paths()[index]}`, "
            f"which does not broadcast to the output's {tuple(shape)}.",
            "Return one partial derivative for each element of the output.",
        )
    return value


def for_each_output(call: Record, method: Method, returned: Any) -> list[Any]:
    """A tensor or a number for each output that has a tangent, and `None` for the others."""
    values = _read(call, method, call.outcome.out, returned, "out")
    for index, (value, meta) in enumerate(zip(values, call.output_metas())):
        if meta is None:
            values[index] = None
        elif value is None:
            raise call.definition.mistake(
                method,
                f"returned None for `{call.result_paths()[index]}`.",
                "Return its tangent, or 0 if that is zero.",
            )
        elif not isinstance(value, Tensor) and not (isinstance(value, _NUMBERS) and value == 0):
            raise _not_a_tensor(call, method, value, call.result_paths()[index])
    return values


def tangent_for(call: Record, method: Method, value: Any, index: int) -> Tensor:
    meta = call.result_metas[index]
    if not isinstance(value, Tensor):
        return meta.zeros()
    # One input's tangent may lack the dimensions that broadcasting gave the output.
    if not is_same_shape(value.shape, meta.shape) and not (
        expands(value.shape, meta.shape)
        and any(is_same_shape(value.shape, m.shape) for m in call.input_metas)
    ):
        raise call.definition.mistake(
            method,
            f"returned shape {tuple(value.shape)} for `{call.result_paths()[index]}`, "
            f"which has shape {tuple(meta.shape)}.",
            "Return a tangent of the output's shape.",
        )
    return spread_like(value, meta)


def spread_like(value: Tensor, meta: Meta) -> Tensor:
    return cast_like(
        value if is_same_shape(value.shape, meta.shape) else value.expand(meta.shape).contiguous(), meta
    )


def cast_like(value: Tensor, meta: Meta) -> Tensor:
    if value.dtype == meta.dtype and value.device == meta.device:
        return value
    if value.is_complex() and is_legacy_batched(raw(value)):
        value = value * 1  # Its wrapper hides a lazy conjugation, which `real` cannot take.
    return (value if meta.dtype.is_complex else value.real).to(meta.device, meta.dtype)


def is_same_shape(a: Sequence[int], b: Sequence[int]) -> bool:
    """`a == b`, which for two ranks would first compare unrelated sizes, and so guard a graph on them."""
    return len(a) == len(b) and tuple(a) == tuple(b)


def expands(shape: Sequence[int], to: Sequence[int]) -> bool:
    return len(shape) <= len(to) and all(a == 1 or a == b for a, b in zip(reversed(shape), reversed(to)))


def _was_broadcast(call: Record, index: int, shape: Sequence[int]) -> bool:
    """Whether the input expands to `shape`, by sizes that another input or an output could have lent it."""
    own = call.input_metas[index].shape
    if not expands(own, shape):
        return False
    others = [
        meta.shape for meta in (*call.input_metas, *call.result_metas) if not is_same_shape(meta.shape, own)
    ]
    padded = (1,) * (len(shape) - len(own)) + tuple(own)
    return all(
        new == old or any(new == size for other in others for size in other)
        for new, old in zip(shape, padded)
    )


def _read(call: Record, method: Method, slot: Slot, value: Any, name: str) -> list[Any]:
    try:
        return slot.read(value, name, method.name == "partials")
    except RuleError as mismatch:
        problem, _, fix = str(mismatch).partition("\n")
        raise call.definition.mistake(method, f"returned the wrong structure: {problem}", fix) from None


def _not_a_tensor(call: Record, method: Method, value: Any, path: str) -> RuleError:
    return call.definition.mistake(
        method,
        f"returned something for `{path}` that is {describe(value)}.",
        "Return a tensor, or 0 for zero. torch.as_tensor makes one from an array.",
    )


def check_elementwise(call: Record) -> None:
    """Raise unless the output has the broadcast shape of the inputs, which `partials` relies on."""
    definition, out = call.definition, call.result_metas[0]
    assert definition.partials
    if call.outcome.out.kind != "tensor":
        raise definition.mistake(
            definition.partials,
            "serves one output tensor, but forward returns a structure.",
            "Write `vjp` instead.",
        )
    if not call.traced and call.input_metas.count(out) == len(call.input_metas):
        return
    varied = [call.input_metas[index] for index in call.differentiable()]
    every = call.input_metas[: call.input_slots[-1].stop]
    if varied and not any(
        is_broadcast(out.shape, [meta.shape for meta in metas]) for metas in (varied, every)
    ):
        shapes = " and ".join(str(tuple(meta.shape)) for meta in varied)
        raise definition.mistake(
            definition.partials,
            f"is for elementwise functions, but forward turns {shapes} into {tuple(out.shape)}, "
            "which is not the inputs' broadcast shape.",
            "Write `vjp` or `jvp` instead.",
        )
    if out.dtype.is_floating_point and any(meta.dtype.is_complex for meta in varied):
        raise definition.mistake(
            definition.partials,
            "gives holomorphic derivatives, but forward turns a complex input into a real output.",
            "Write `vjp` or `jvp` instead.",
        )


def is_broadcast(shape: Sequence[int], shapes: Sequence[Sequence[int]]) -> bool:
    if len(shape) != max(map(len, shapes)):
        return False
    for back in range(1, len(shape) + 1):
        sizes = [other[-back] for other in shapes if len(other) >= back]
        if not any(size == shape[-back] for size in sizes) or any(
            s != 1 and s != shape[-back] for s in sizes
        ):
            return False
    return True
