"""torch.func's `grad`, `grad_and_value`, `vjp` and `jvp`, over structures."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchrules._errors import RuleError
from torchrules._structures.arguments import Argument, FlatCall
from torchrules._torch import functorch, saved_hooks
from torchrules._torch.frames import traced_whole_or_not_at_all
from torchrules._torch.reflection import untraced

Unused = Literal["zeros", "raise"]

_WHAT_COUNTS = (
    "Only floating-point and complex tensors count: not Python numbers, buffers or frozen parameters."
)


def grad(
    f: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    *,
    has_aux: bool = False,
    unused: Unused = "zeros",
) -> Callable[..., Any]:
    """The function that gives the gradient of `f`, with the type and fields of the argument `argnums`.

    With `has_aux`, `f` returns `(value, aux)` and the result is `(gradient, aux)`. A tensor that the
    value does not depend on gets zeros, or with `unused="raise"` an error that names it.
    """
    _check_unused(unused)

    def gradient_of_f(*args: Any, **kwargs: Any) -> Any:
        gradient, _, aux = _differentiate(f, argnums, has_aux, unused, args, kwargs)
        return (gradient, aux) if has_aux else gradient

    return _named_after(f, gradient_of_f)


def grad_and_value(
    f: Callable[..., Any],
    argnums: int | Sequence[int] = 0,
    *,
    has_aux: bool = False,
    unused: Unused = "zeros",
) -> Callable[..., Any]:
    """Like `grad`, but the result is `(gradient, value)`, or with `has_aux` `(gradient, (value, aux))`."""
    _check_unused(unused)

    def gradient_and_value_of_f(*args: Any, **kwargs: Any) -> Any:
        gradient, value, aux = _differentiate(f, argnums, has_aux, unused, args, kwargs)
        return gradient, ((value, aux) if has_aux else value)

    return _named_after(f, gradient_and_value_of_f)


@traced_whole_or_not_at_all
def vjp(f: Callable[..., Any], *args: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`(f(*args), pullback)`, where `pullback(cotangent)` is a tuple of one gradient for each argument.

    With `has_aux`, `f` returns `(out, aux)` and the result is `(out, pullback, aux)`.
    """
    arguments = [Argument(arg, _argument_name(f, index)) for index, arg in enumerate(args)]
    call = FlatCall(f, arguments, has_aux)
    outputs, pull, (exact, *aux) = _transform(call, torch.func.vjp, call.run, call.primals(), has_aux=True)
    result = call.result

    def pullback(
        cotangent: Any, retain_graph: bool = True, create_graph: bool | None = None
    ) -> tuple[Any, ...]:
        (gradients,) = pull(result.cotangents(cotangent, outputs), retain_graph, create_graph)
        return tuple([argument.gradient(values) for argument, values in zip(arguments, gradients)])

    out = result.around(outputs, exact)
    return (out, pullback, call.aux.around(*aux)) if has_aux else (out, pullback)


@traced_whole_or_not_at_all
def jvp(
    f: Callable[..., Any], args: Sequence[Any], tangents: Sequence[Any], *, has_aux: bool = False
) -> tuple[Any, ...]:
    """`(f(*args), its tangent)`, given a tangent for each argument, with that argument's type and fields.

    With `has_aux`, `f` returns `(out, aux)` and the result is `(out, tangent, aux)`.
    """
    if type(args) not in (tuple, list) or type(tangents) not in (tuple, list) or len(args) != len(tangents):
        raise RuleError(
            "torchrules.jvp takes a tuple of arguments and a tuple of as many tangents: (x,), (dx,)."
        )
    arguments = [Argument(arg, _argument_name(f, index)) for index, arg in enumerate(args)]
    call = FlatCall(f, arguments, has_aux)
    if not any(call.primals()):
        raise RuleError("torchrules.jvp has no tensor to differentiate in its arguments.\n" + _WHAT_COUNTS)
    directions = [argument.tangents(tangents[i], f"tangents[{i}]") for i, argument in enumerate(arguments)]

    def run_on_copies(primals: list[list[Tensor]]) -> Any:
        # Reverse mode refuses to change an argument in place, but forward mode would.
        return call.run([[tensor.clone() for tensor in group] for group in primals])

    outputs, pushed, (exact, *aux) = _transform(
        call, torch.func.jvp, run_on_copies, (call.primals(),), (directions,), has_aux=True
    )
    out, tangent = call.result.around(outputs, exact), call.result.around(pushed, exact)
    return (out, tangent, call.aux.around(*aux)) if has_aux else (out, tangent)


@traced_whole_or_not_at_all
def _differentiate(
    f: Callable[..., Any],
    argnums: Any,
    has_aux: bool,
    unused: Unused,
    args: Sequence[Any],
    kwargs: dict[str, Any],
) -> tuple[Any, Tensor, Any]:
    chosen = _positions(argnums, len(args))
    # Any other module is copied too, so that it may update its buffers and yet stay unchanged.
    others = [i for i, arg in enumerate(args) if i not in chosen and isinstance(arg, torch.nn.Module)]
    positions = chosen + others
    arguments = [Argument(args[i], _argument_name(f, i), differentiated=i in chosen) for i in positions]
    for argument in arguments[: len(chosen)]:
        if not argument.active:
            raise RuleError(f"`{argument.layout.name}` holds no tensor to differentiate.\n{_WHAT_COUNTS}")

    def with_the_rest(*rebuilt: Any) -> Any:
        given = dict(zip(positions, rebuilt))
        return f(*[given.get(i, arg) for i, arg in enumerate(args)], **kwargs)

    call = FlatCall(with_the_rest, arguments, has_aux)
    reached: list[bool] = []

    def scalar(primals: list[list[Tensor]]) -> Any:
        outputs, rest = call.run(primals)
        is_bare_tensor = call.result.layout.paths == ("",)
        if not is_bare_tensor or not outputs or outputs[0].dim() or outputs[0].is_complex():
            raise RuleError(
                "torchrules.grad needs a function that returns one real floating-point scalar tensor.\n"
                "Reduce the result, say with .sum(); pass has_aux=True if it returns a pair; "
                "or use torchrules.vjp."
            )
        if unused == "raise":
            _note_reached(outputs[0], [tensor for group in primals for tensor in group], reached)
        return outputs[0], rest

    gradients, (value, (_, *aux)) = _transform(
        call, torch.func.grad_and_value(scalar, has_aux=True), call.primals()
    )
    if not all(reached):
        paths = [path for argument in arguments for path in argument.paths()]
        missing = ", ".join([f"`{path}`" for path, flag in zip(paths, reached) if not flag])
        raise RuleError(
            f"The result does not depend on {missing}.\n"
            'Check that nothing detaches it on the way, or pass unused="zeros" to get zeros.'
        )
    results = tuple([arguments[i].gradient(gradients[i]) for i in range(len(chosen))])
    return results[0] if isinstance(argnums, int) else results, value, call.aux.around(*aux)


def _transform(call: FlatCall, transform: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if is_dynamo_compiling():
        return transform(*args, **kwargs)
    with saved_hooks.set_aside(), call.under_way():
        if functorch.is_stifled():
            return functorch.outside_inference_mode(transform, *args, **kwargs)
        return transform(*args, **kwargs)


def _note_reached(value: Tensor, primals: list[Tensor], reached: list[bool]) -> None:
    """By the end of the backward pass, `reached` says of each primal whether a gradient came to it."""
    if is_dynamo_compiling():
        reached.extend(untraced(_dependence, value, primals))
        return
    for index, primal in enumerate(primals):
        reached.append(False)
        primal.register_hook(lambda gradient, index=index: reached.__setitem__(index, gradient is not None))


def _dependence(value: Tensor, primals: list[Tensor]) -> tuple[bool, ...]:
    if not value.requires_grad:
        return (False,) * len(primals)
    gradients = torch.autograd.grad(value, primals, allow_unused=True, retain_graph=True)
    return tuple(gradient is not None for gradient in gradients)


def _positions(argnums: Any, count: int) -> list[int]:
    numbers = list(argnums) if isinstance(argnums, (tuple, list)) else [argnums]
    positions = [n % count for n in numbers if isinstance(n, int) and -count <= n < count]
    if not numbers or len(set(positions)) != len(numbers):
        raise RuleError(f"argnums={argnums!r} must name distinct positional arguments; the call has {count}.")
    return positions


def _check_unused(unused: str) -> None:
    if unused not in ("zeros", "raise"):
        raise RuleError(f'unused={unused!r} must be "zeros" or "raise".')


def _argument_name(f: Callable[..., Any], index: int) -> str:
    if inspect.isfunction(f) and index < f.__code__.co_argcount:
        return f.__code__.co_varnames[index]
    return f"args[{index}]"


def _named_after(f: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    return wrapper if is_dynamo_compiling() else functools.update_wrapper(wrapper, f, updated=())
