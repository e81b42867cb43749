"""A Function under compile and export, where there are no values, so its `ctx` is kept as residuals."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchrules._errors import RuleError
from torchrules._interop.functions.by_hand import (
    as_tuple,
    is_differentiable,
    is_inexact_tensor,
    run_backward,
    seed_for,
    with_defaults,
)
from torchrules._rule.markers import keep
from torchrules._rule.reading.closed_code import Reach
from torchrules._rule.reading.slots import meta_of
from torchrules._structures.tree import flatten
from torchrules._torch import eager, function_context, functorch
from torchrules._torch.function_context import Context


def can_trace(function: Any, args: Sequence[Any]) -> bool:
    """Try both directions on the compiler's fake tensors."""
    with functorch.Outside(), function_context.faking(), torch.no_grad():
        args = [_blank(arg) if isinstance(arg, Tensor) else arg for arg in with_defaults(function, args)]
        ctx = Context([is_inexact_tensor(arg) for arg in args])
        try:
            out = function_context.run_forward(function, ctx, args)
            run_backward(function, ctx, [seed_for(ctx, value, None) for value in as_tuple(out)])
        except Exception:
            return False
    return not any(eager.version(arg) for arg in args if isinstance(arg, Tensor))


def traceable_methods(function: Any) -> dict[str, Callable[..., Any]]:
    def forward(*args: Any) -> Any:
        args = tuple(_requiring_grad(function, with_defaults(function, args)))
        ctx = Context([is_inexact_tensor(arg) for arg in args])
        out = function_context.run_forward(function, ctx, args)
        varies = [is_differentiable(value, ctx) for value in as_tuple(out)]
        ctx.non_differentiable = ctx.saved_for_forward = ()
        # Backward gets zeros for a constant output, and these remember their shapes.
        zeros = [
            torch.zeros_like(value) if isinstance(value, Tensor) and not flag else None
            for value, flag in zip(as_tuple(out), varies)
        ]
        nests_tensors = [not isinstance(arg, Tensor) and bool(flatten(arg, "argument")[0]) for arg in args]
        return keep(out, state=(ctx, varies, zeros, nests_tensors))

    def vjp(grad: Any, state: Any) -> Any:
        ctx, varies, zeros, nests_tensors = state
        seeds = [
            seed_for(ctx, cotangent if flag else None, None if zero is None else meta_of(zero))
            for cotangent, flag, zero in zip(as_tuple(grad), varies, zeros)
        ]
        gradients = [0 if gradient is None else gradient for gradient in run_backward(function, ctx, seeds)]
        # A Function gives no gradient to a nested tensor, and `None` makes it an error to want one.
        return tuple(None if nested else gradient for gradient, nested in zip(gradients, nests_tensors))

    return {"forward": forward, "vjp": vjp}


def _blank(tensor: Tensor) -> Tensor:
    sizes = [function_context.example_size(size) for size in tensor.shape]
    return torch.empty(sizes, dtype=tensor.dtype, device=tensor.device)


def _requiring_grad(function: Any, args: Sequence[Any]) -> Sequence[Any]:
    """A forward may save only for the arguments that require grad."""
    if "requires_grad" not in Reach(function.forward).names:
        return args
    if functorch.depth():
        raise RuleError(
            f"{function.__name__}.forward reads `requires_grad`, which a compiled vmap hides.\n"
            "Read ctx.needs_input_grad instead, or leave the call uncompiled."
        )
    return [a.detach().requires_grad_() if is_inexact_tensor(a) else a for a in args]
