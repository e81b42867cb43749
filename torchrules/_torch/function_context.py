"""A `ctx` for running an `autograd.Function`'s methods by hand, outside autograd."""

import functools
import inspect
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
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
    """A Function's backward without `once_differentiable`, which would hide from autograd that it is linear."""
    backward = function.vjp if overrides(function, "vjp") else function.backward
    while inspect.isfunction(backward) and backward.__globals__ is vars(torch.autograd.function):
        if not hasattr(backward, "__wrapped__"):
            break
        backward = backward.__wrapped__
    return backward  # type: ignore[no-any-return]


def without_amp_context(method: Any) -> Any:
    """A method under `custom_fwd` or `custom_bwd`, which take the first argument for a `ctx`, as one with none."""
    if getattr(method, "__globals__", None) is not vars(torch.amp.autocast_mode):
        return method
    captured = inspect.getclosurevars(method).nonlocals
    if "fwd" not in captured or captured["cast_inputs"] is None:
        return captured.get("fwd") or captured.get("bwd") or method
    written, settings = captured["fwd"], {name: captured[name] for name in ("device_type", "cast_inputs")}
    casting = torch.amp.custom_fwd(lambda ctx, *args, **kwargs: written(*args, **kwargs), **settings)
    return functools.wraps(method)(lambda *args, **kwargs: casting(Context(()), *args, **kwargs))


def name_of_refused(error: Exception) -> str | None:
    """The Function whose `apply` has raised. A torch that has that in C++ does not tell."""
    frame, _ = list(traceback.walk_tb(error.__traceback__))[-1]
    is_apply = frame.f_globals is vars(torch.autograd.function) and frame.f_code.co_name == "apply"
    return frame.f_locals["cls"].__name__ if is_apply else None
