"""What torch's operator registry says of an op's parameters."""

import functools
import inspect
from typing import Any, NamedTuple

import torch

REQUIRED = inspect.Parameter.empty


class Parameter(NamedTuple):
    name: str
    #: "tensor", "number", "sequence", "flag" or "any".
    takes: str
    default: Any
    keyword_only: bool


def is_operator(op: object) -> bool:
    return isinstance(op, (type(torch.ops.aten.add), type(torch.ops.aten.add.Tensor)))


def packet_of(op: Any) -> Any:
    return getattr(op, "overloadpacket", op)


def overloads(packet: Any) -> list[Any]:
    return [getattr(packet, name) for name in packet.overloads()]


def aten_packet(name: str) -> Any:
    packet = getattr(torch.ops.aten, name, None)
    return packet if is_operator(packet) else None


def is_aten(op: Any) -> bool:
    return packet_of(op)._qualified_op_name.startswith("aten::")  # type: ignore[no-any-return]


def has_tensors(packet: Any) -> bool:
    """Whether it takes or returns any. TorchScript's registry also holds `manual_seed` and the like."""
    return any("Tensor" in str(overload._schema) for overload in overloads(packet))


def may_draw(packet: Any) -> bool:
    return any(torch.Tag.nondeterministic_seeded in overload.tags for overload in overloads(packet))


@functools.cache
def changes_view_in_place(packet: Any) -> bool:
    return any(torch.Tag.inplace_view in overload.tags for overload in overloads(packet))


@functools.cache
def is_pointwise(packet: Any) -> bool:
    return any(torch.Tag.pointwise in overload.tags for overload in overloads(packet))


@functools.cache
def may_return_view(packet: Any) -> bool:
    aliases = (result.alias_info for overload in overloads(packet) for result in overload._schema.returns)
    return any(alias is not None and not alias.is_write for alias in aliases)


def gives_new_tensors(op: Any) -> bool:
    """Whether its results are in no operand's memory. The `unsafe` splits only say that they are not."""
    return "unsafe" not in op.name() and all(result.alias_info is None for result in op._schema.returns)


def out_of_place(op: Any) -> Any:
    """For an overload that changes each element of its first operand, the op that makes a new tensor; or `None`."""
    name = getattr(packet_of(op), "__name__", "")
    return aten_packet(name[:-1]) if name.endswith("_") and torch.Tag.pointwise in op.tags else None


def alternatives_of(function: Any) -> list[Any]:
    """The two functions between which one such as `max_pool2d` chooses by a flag, off and on; or else itself."""
    choices: Any = torch._jit_internal.boolean_dispatched
    return [choices[function][key] for key in ("if_false", "if_true")] if function in choices else [function]


def binding_for_functional(name: str) -> Any:
    """The built-in function of this name that `torch.nn.functional` calls, if there is one."""
    return getattr(torch._C._nn, name, None)


def signatures(op: Any) -> list[tuple[Parameter, ...]]:
    """Of each overload that takes a tensor and has no `out=`. `self` is called `input`, as in Python."""
    found = []
    for overload in overloads(op) if packet_of(op) is op else [op]:
        arguments = overload._schema.arguments
        if any("Tensor" in str(a.type) for a in arguments) and not any(a.is_out for a in arguments):
            found.append(tuple(_parameter(argument) for argument in arguments))
    return found


def _parameter(argument: Any) -> Parameter:
    written = str(argument.type).removeprefix("Optional[")
    kinds = {"Tensor": "tensor", "List": "sequence", "number": "number", "float": "number", "bool": "flag"}
    takes = next((kind for start, kind in kinds.items() if written.startswith(start)), "any")
    default = argument.default_value if argument.has_default_value() else REQUIRED
    if default is REQUIRED and str(argument.type).startswith("Optional["):
        default = None
    name = "input" if argument.name == "self" else argument.name
    return Parameter(
        name, takes, tuple(default) if isinstance(default, list) else default, argument.kwarg_only
    )
