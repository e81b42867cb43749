"""The functions that Dynamo puts in its graph without tracing them, and so offers to no mode."""

import functools
import types
from collections.abc import Callable
from typing import Any

from torch.nn import functional

from torchrules._torch import checked
from torchrules._torch.dynamo_tracing import apply_point


def is_allowed_in_graph(function: object) -> bool:
    """Whether Dynamo records calls to it without looking inside."""
    with checked():
        from torch._dynamo.trace_rules import is_callable_allowed

    return bool(is_callable_allowed(function))


@functools.cache
def run_whole_functions_by(run: Callable[..., Any], plan: Callable[[Any], Any], mode: type) -> None:
    """From now on, under such a mode, have Dynamo record `run(*plan(f), ...)` for a user's whole function `f`.

    Dynamo offers those to no mode. It traces `plan`, which may return `()` to leave the call alone.
    """
    with checked():
        from torch._dynamo.variables import TorchInGraphFunctionVariable

        from torchrules._torch.traced_reflection import symbolic

        whole: Any = TorchInGraphFunctionVariable
        applied = apply_point()[0]
        call_function, call_method = whole.call_function, applied.call_method

    def is_under_mode(tx: Any) -> bool:
        modes = tx.symbolic_torch_function_state.mode_stack
        return any(isinstance(getattr(each, "value", None), mode) for each in modes)

    def diverted_function(variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        is_planned = is_under_mode(tx) and _is_users(variable.value)
        if is_planned and (leading := symbolic(plan).call_function(tx, [variable], {}).items):
            variable, args = variable.clone(value=run, source=None), [*leading, *args]
        return call_function(variable, tx, args, kwargs)

    def diverted_method(variable: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        function = variable.fn_cls
        if not (name == "apply" and is_under_mode(tx) and is_allowed_in_graph(function)):
            return call_method(variable, tx, name, args, kwargs)

        def apply(*args: Any, **kwargs: Any) -> Any:
            return function.apply(*args, **kwargs)

        apply.__module__ = function.__module__
        return diverted_function(whole(apply), tx, args, kwargs)

    whole.call_function, applied.call_method = diverted_function, diverted_method


@functools.cache
def trace_cross_entropy_loss() -> None:
    """From now on, have Dynamo trace a `CrossEntropyLoss` that compiled code makes, as it does any other module."""
    with checked():
        from torch._dynamo.variables import UserDefinedClassVariable

        from torchrules._torch.traced_reflection import symbolic

    def traced(variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        return symbolic(_cross_entropy_loss).call_function(tx, args, kwargs)

    UserDefinedClassVariable._call_cross_entropy_loss = traced  # type: ignore[method-assign,assignment]


def _cross_entropy_loss(*settings: Any, **named: Any) -> Any:
    return lambda input, target: functional.cross_entropy(input, target, *settings, **named)


def _is_users(function: Any) -> bool:
    # A leaf function hides its ops in eager code too, as a custom op does.
    if hasattr(function, "_torchdynamo_leaf_real_fn"):
        return False
    is_marked = type(function) is types.FunctionType or is_allowed_in_graph(function)
    return is_marked and str(function.__module__).partition(".")[0] not in ("torch", "torchrules")
