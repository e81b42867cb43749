"""Make a rule of an existing `autograd.Function`, without editing it."""

import copyreg
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from torchrules import _events
from torchrules._errors import RuleError
from torchrules._interop.function_runs import Application, Boxed, is_differentiable, run_backward, seed_for
from torchrules._rule.base import Rule
from torchrules._rule.captures import is_tracked
from torchrules._rule.closed_code import Reach
from torchrules._rule.markers import keep, opaque
from torchrules._rule.module import RuleModule
from torchrules._rule.slots import is_inexact, meta_of
from torchrules._structures.tree import flatten, rebuild
from torchrules._torch import eager, function_context, functorch, saved_hooks
from torchrules._torch.compiler import tracing
from torchrules._torch.reflection import evaluate, traced_whole_or_not_at_all

_RULE = "_torchrules_rule"


def from_function(function: type[Function]) -> type[Rule]:
    """A rule that runs `function`, with the same positional arguments.

    First-order reverse mode and vmap always work, and forward mode wherever `backward` is linear.
    Higher derivatives raise `RuleError`, since nothing says what the Function's `ctx` depends on.
    """
    if not _is_subclass(function, Function):
        raise RuleError(f"from_function takes a subclass of torch.autograd.Function, not {function!r}.")
    if generated_for := rule_behind(function):
        return generated_for
    if not function_context.overrides(function, "forward"):
        raise RuleError(f"{function.__name__} has no forward.\nPass the subclass that defines one.")
    if _RULE not in vars(function):
        setattr(function, _RULE, _make_rule(function))
    return vars(function)[_RULE]  # type: ignore[no-any-return]


def rule_behind(function: type) -> type[Rule] | None:
    """`MyRule`, for `MyRule.function`."""
    rule = getattr(function, "rule", None)
    return rule if getattr(rule, "function", None) is function else None


def as_rule(rule: Any, taker: str) -> Any:
    if evaluate(_is_subclass, rule, Rule):
        return rule
    if evaluate(_is_subclass, rule, Function):
        return rule.rule if evaluate(_convert, rule) else getattr(rule, _RULE)
    raise RuleError(f"{taker} takes a Rule or an autograd.Function, the class itself; not {rule!r}.")


def _is_subclass(value: object, base: type) -> bool:
    return isinstance(value, type) and issubclass(value, base)


def _convert(function: type[Function]) -> bool:
    """Whether it was a rule already. Dynamo can take a literal from this, but not a class."""
    return from_function(function) is rule_behind(function)


class _Converted(type(Rule)):  # type: ignore[misc]
    """The class of these rules, which pickle as the call that makes them."""

    def __new__(cls, name: str, bases: tuple[type, ...], members: dict[str, Any]) -> Any:
        if bases != (Rule,):
            raise RuleError(
                f"{name} cannot extend a rule from from_function.\nSubclass the Function, and convert that."
            )
        return super().__new__(cls, name, bases, members)


copyreg.pickle(_Converted, lambda rule: (from_function, (rule.original,)))  # type: ignore[arg-type, return-value]


def _make_rule(function: Any) -> type[Rule]:
    def forward(*args: Any, application: Application | None = None, spread: Tensor | None = None) -> Any:
        if application is None:  # Not through `apply`: the arguments are still the Function's own.
            leaves, application = _prepare(function, args)
            args = tuple(leaves)
        out, ticket = application.forward(args)
        return keep(out, ticket=ticket)

    def vjp(grad: Any, ticket: Tensor, application: Application) -> Any:
        return application.run_of(ticket).vjp(grad)

    def jvp(tangent: Any, ticket: Tensor, application: Application) -> Any:
        return application.run_of(ticket).jvp(tangent)

    rule = _named_like(function, {method.__name__: opaque(method) for method in (forward, vjp, jvp)})
    apply_to_leaves, traceable = rule.apply, _make_traceable_rule(function)
    traceable.stands_for = rule

    @traced_whole_or_not_at_all
    def choose_route(*args: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() and not evaluate(_can_trace, function, args):
            # Dynamo takes this for a graph break, and the call then runs uncompiled.
            raise RuleError(
                f"{function.__name__} depends on values or works in place, so it cannot be compiled."
            )
        if torch.compiler.is_dynamo_compiling() or _has_no_values(args):
            return traceable.apply(*args)
        return _apply(function, apply_to_leaves, args)

    def apply(*args: Any) -> Any:  # A frame that torch.compile can start from.
        return choose_route(*args)

    apply.__code__ = apply.__code__.replace()  # Dynamo counts recompilations for each code object.
    rule.module = staticmethod(lambda: RuleModule(rule, {}))
    rule.apply = rule.function.apply = staticmethod(apply)
    return rule  # type: ignore[no-any-return]


def _named_like(function: Any, methods: dict[str, Any]) -> Any:
    names = {key: getattr(function, key) for key in ("__module__", "__qualname__", "__doc__")}
    surrogate = getattr(function, "surrogate", False) is True
    return _Converted(
        function.__name__, (Rule,), {**names, **methods, "original": function, "surrogate": surrogate}
    )


def _with_defaults(function: Any, args: Sequence[Any]) -> Sequence[Any]:
    """As `Function.apply` fills them in, for `setup_context`."""
    if not function_context.overrides(function, "setup_context"):
        return args
    bound = inspect.signature(function.forward).bind(*args)
    bound.apply_defaults()
    return bound.args


def _has_no_values(args: Sequence[Any]) -> bool:
    is_empty_batch = any(size == 0 for size, _ in _vmaps())
    return tracing() or is_empty_batch or any(isinstance(arg, Tensor) and arg.is_meta for arg in args)


def _vmaps() -> list[tuple[int, str]]:
    return [functorch.vmap_settings(t) for t in functorch.stack() if t.key() == functorch.VMAP]


def _is_tracked(tensor: Tensor) -> bool:
    return is_inexact(tensor) and is_tracked(tensor, grad_enabled=True)


def _takes_part(argument: object) -> bool:
    """Whether it holds a tensor that a transform or autograd follows. If not, it is left as it is."""
    try:
        leaves = flatten(argument, "argument")[0]
    except RuleError:
        return False
    return any(functorch.level_of(leaf) != -1 or _is_tracked(leaf) for leaf in leaves)


def _prepare(function: Any, args: Sequence[Any]) -> tuple[list[Tensor], Application]:
    # One structure, so that a module argument shares its parameters with those passed beside it.
    args = _with_defaults(function, args)
    leaves, layout = flatten(
        [a if isinstance(a, Tensor) or _takes_part(a) else Boxed(a) for a in args], "args"
    )
    direct = [next((number for number, leaf in enumerate(leaves) if leaf is arg), None) for arg in args]
    return leaves, Application(function, layout, direct, [_is_tracked(leaf) for leaf in leaves])


def _apply(function: Any, apply_to_leaves: Callable[..., Any], args: Sequence[Any]) -> Any:
    leaves, application = _prepare(function, args)
    randomness = {setting for _, setting in _vmaps()}
    with saved_hooks.set_aside() as hooks:
        application.holds_runs = bool(randomness or hooks)
    application.same_draws = randomness == {"same"}
    # Batched, so that each example runs forward and draws for itself even if no input is batched.
    spread = (
        torch.rand((), generator=torch.Generator(), device="cpu") if randomness == {"different"} else None
    )

    for number, leaf in enumerate(leaves):
        is_batched = functorch.raw(leaf).dim() != leaf.dim()
        if not application.tracked[number] and not is_batched:
            application.originals[number] = functorch.raw(leaf)
    out = apply_to_leaves(*leaves, application=application, spread=spread)
    application.originals = {}
    outputs = list(out) if isinstance(out, tuple) else [out]
    for at in application.constant:
        tensors, layout = flatten(outputs[at], "out")
        outputs[at] = rebuild(layout, [tensor.detach() for tensor in tensors])
    for at, values in application.python_outputs.items():
        first = flatten(values[0], "out")[1]
        outputs[at] = values[0] if all(flatten(v, "out")[1] == first for v in values[1:]) else values
    for at, position in application.dirty.items():
        outputs[at] = args[position].copy_(outputs[at])
    return tuple(outputs) if isinstance(out, tuple) else outputs[0]


def _can_trace(function: Any, args: Sequence[Any]) -> bool:
    """Try both directions on the compiler's fake tensors."""
    with functorch.Outside(), function_context.faking(), torch.no_grad():
        args = [_blank(arg) if isinstance(arg, Tensor) else arg for arg in _with_defaults(function, args)]
        ctx = function_context.Context([isinstance(arg, Tensor) and is_inexact(arg) for arg in args])
        try:
            out = function_context.run_forward(function, ctx, args)
            run_backward(
                function, ctx, [seed_for(ctx, v, None) for v in (out if isinstance(out, tuple) else (out,))]
            )
        except Exception:
            return False
    return not any(eager.version(arg) for arg in args if isinstance(arg, Tensor))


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
    return [a.detach().requires_grad_() if isinstance(a, Tensor) and is_inexact(a) else a for a in args]


def _make_traceable_rule(function: Any) -> Any:
    """For compile and export, where there are no values, and so the `ctx` must be made of residuals."""

    def forward(*args: Any) -> Any:
        args = tuple(_requiring_grad(function, _with_defaults(function, args)))
        ctx = function_context.Context([isinstance(arg, Tensor) and is_inexact(arg) for arg in args])
        out = function_context.run_forward(function, ctx, args)
        outputs = out if isinstance(out, tuple) else (out,)
        varies = [is_differentiable(value, ctx) for value in outputs]
        ctx.non_differentiable = ctx.saved_for_forward = ()
        zeros = [
            torch.zeros_like(v) if isinstance(v, Tensor) and not flag else None
            for v, flag in zip(outputs, varies)
        ]
        holds = [not isinstance(arg, Tensor) and bool(flatten(arg, "argument")[0]) for arg in args]
        return keep(out, state=(ctx, varies, zeros, holds))

    def vjp(grad: Any, state: Any) -> Any:
        ctx, varies, zeros, holds = state
        places = zip(grad if isinstance(grad, tuple) else (grad,), varies, zeros)
        grads = [
            seed_for(ctx, g if flag else None, None if z is None else meta_of(z)) for g, flag, z in places
        ]
        found = run_backward(function, ctx, grads)
        return tuple(None if hidden else 0 if g is None else g for g, hidden in zip(found, holds))

    rule = _named_like(function, {"forward": forward, "vjp": vjp})
    _events.defined.discard(rule)
    return rule
