"""A `ctx` for running an `autograd.Function`'s methods by hand, outside autograd."""

import contextlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import Function
from torch.autograd.function import FunctionCtx


class Context(FunctionCtx):
    # `FunctionCtx` sets these.
    to_save: tuple[Any, ...] = ()
    saved_for_forward: tuple[Any, ...] = ()
    dirty_tensors: tuple[Any, ...] = ()
    non_differentiable: tuple[Any, ...] = ()
    materialize_grads = True

    def __init__(self, needs_input_grad: Sequence[bool]) -> None:
        self.needs_input_grad = tuple(needs_input_grad)

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        return tuple(self.to_save)

    saved_variables = saved_tensors


def overrides(function: Any, method: str) -> bool:
    return getattr(function, method) is not getattr(Function, method)


def run_forward(function: Any, ctx: Context, args: Sequence[Any]) -> Any:
    with torch.no_grad():
        if not overrides(function, "setup_context"):
            return function.forward(ctx, *args)
        out = function.forward(*args)
        function.setup_context(ctx, tuple(args), out)
        return out


def backward_of(function: Any) -> Callable[..., Any]:
    """Without `once_differentiable`, which would hide from autograd that it is linear."""
    backward = function.vjp if overrides(function, "vjp") else function.backward
    while inspect.isfunction(backward) and backward.__globals__ is vars(torch.autograd.function):
        if not hasattr(backward, "__wrapped__"):
            break
        backward = backward.__wrapped__
    return backward  # type: ignore[no-any-return]


def faking() -> contextlib.AbstractContextManager[Any]:
    """New tensors have no values, in a mode that leaves no mark on the compiler's."""
    return FakeTensorMode(allow_non_fake_inputs=True)


def example_size(size: Any) -> int:
    """The value that a symbolic size has in this trace, without guarding on it."""
    return size if isinstance(size, int) else size.node.hint or 2
