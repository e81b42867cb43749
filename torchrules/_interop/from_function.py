"""Make a rule of an existing `autograd.Function`, without editing it."""

import copyreg
import types
from typing import Any

import torch
from torch.autograd import Function

from torchrules._errors import RuleError
from torchrules._interop.functions.by_hand import with_defaults
from torchrules._interop.functions.run import Application, FunctionRun
from torchrules._rule.base import Rule
from torchrules._rule.markers import opaque
from torchrules._rule.module import RuleModule
from torchrules._torch import function_context
from torchrules._torch.compiler import tracing
from torchrules._torch.frames import traced_whole_or_not_at_all
from torchrules._torch.reflection import untraced

_RULE = "_torchrules_rule"
#: The rules that compiled code has asked for.
_converted = types.SimpleNamespace()


def from_function(function: type[Function]) -> type[Rule]:
    """A rule that runs `function`, with the same positional arguments.

    First-order reverse mode and vmap always work, and forward mode wherever `backward` is linear.
    Higher derivatives raise `RuleError`, since nothing says what the Function's `ctx` depends on.
    """
    if torch.compiler.is_dynamo_compiling() and untraced(_is_subclass, function, Function):
        return as_rule(function, "from_function")  # type: ignore[no-any-return]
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
    """The rule whose `.function` this is, if it is one."""
    rule = getattr(function, "rule", None)
    return rule if getattr(rule, "function", None) is function else None


def as_written(rule: Any) -> Any:
    """The Function that `from_function` made this rule of, or else the rule itself."""
    return rule.original if isinstance(rule, _Converted) else rule


def as_rule(rule: Any, taker: str) -> Any:
    """`from_function` for a Function, in a way that Dynamo can trace. `taker` is named in the error."""
    if untraced(_is_subclass, rule, Rule):
        return rule
    if untraced(_is_subclass, rule, Function):
        if not torch.compiler.is_dynamo_compiling():
            return from_function(rule)
        return getattr(_converted, untraced(_convert, rule))
    raise RuleError(f"{taker} takes a Rule or an autograd.Function, the class itself; not {rule!r}.")


def _is_subclass(value: object, base: type) -> bool:
    return isinstance(value, type) and issubclass(value, base)


def _convert(function: type[Function]) -> str:
    """The name of its rule in `_converted`. Dynamo can take a literal from this, but not a class."""
    rule = from_function(function)
    setattr(_converted, name := f"at_{id(rule)}", rule)
    return name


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
    """An opaque rule whose residual is the Function's `ctx`."""

    def forward(*args: Any) -> Any:
        return FunctionRun(function).forward(args)

    def vjp(grad: Any, run: FunctionRun, saved: Any = ()) -> Any:
        return run.vjp(grad, saved)

    def jvp(tangent: Any, run: FunctionRun, saved: Any = ()) -> Any:
        return run.jvp(tangent, saved)

    members = {
        **{key: getattr(function, key) for key in ("__module__", "__qualname__", "__doc__")},
        **{method.__name__: opaque(method) for method in (forward, vjp, jvp)},
        "original": function,
        "_is_converted": True,
        "materialize_grads": False,  # Its `ctx` says.
        "surrogate": getattr(function, "surrogate", False) is True,
    }
    rule: Any = _Converted(function.__name__, (Rule,), members)
    apply_rule = rule.apply

    @traced_whole_or_not_at_all
    def apply_function(*args: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or tracing():
            return apply_rule(*args)
        given = with_defaults(function, args)
        return Application(given).apply(apply_rule, given)

    def apply(*args: Any) -> Any:  # A frame that torch.compile can start from.
        return apply_function(*args)

    apply.__code__ = apply.__code__.replace()  # Dynamo counts recompilations for each code object.
    vars(apply).update(vars(apply_rule))
    rule.module = staticmethod(lambda: RuleModule(rule, {}))
    rule.apply = rule.function.apply = staticmethod(apply)
    return rule  # type: ignore[no-any-return]
