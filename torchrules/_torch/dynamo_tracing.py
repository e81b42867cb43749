"""Listening to Dynamo without changing what it compiles. Importing this does not import Dynamo."""

import sys
from types import CodeType, FrameType
from typing import Any

import torch

PACKAGE = "torch._dynamo"
#: The name of the function that a call of compiled code begins in.
COMPILED_ENTRY = "compile_wrapper"


def switch_point() -> tuple[Any, str]:
    """The place of a function that a compiled one calls as it starts and as it ends, but not if it runs eagerly."""
    return sys.modules["torch._dynamo.eval_frame"], "set_skip_guard_eval_unsafe"


def lookup_point() -> tuple[Any, str]:
    """The place of the function that finds torch's functions by name, for a table that Dynamo builds once."""
    return sys.modules["torch._dynamo.trace_rules"], "load_object"


def inline_point() -> tuple[Any, str]:
    """The place of the class method that is given the translator and the callee of each traced Python call."""
    return sys.modules["torch._dynamo.symbolic_convert"].InliningInstructionTranslator, "inline_call"


def apply_point() -> tuple[Any, str]:
    """The place of the method that is given the translator for each traced `Function.apply`."""
    return sys.modules["torch._dynamo.variables"].AutogradFunctionVariable, "call_apply"


def keep_backward_point() -> tuple[Any, str]:
    """The place of the method that runs inside `apply_point` only if the Function's backward goes into the graph."""
    return sys.modules[
        "torch._dynamo.variables.higher_order_ops"
    ].AutogradFunctionApplyVariable, "call_function"


def applied_function(variable: Any) -> type:
    function: type = variable.fn_cls
    return function


def inlined_code(callee: Any) -> CodeType | None:
    try:
        code = callee.get_code()
    except Exception:  # Not every kind of callee has code, and each says so in its own way.
        return None
    return code if isinstance(code, CodeType) else None


def traced_stack(translator: Any) -> list[tuple[CodeType, int]]:
    """The code and line being traced, innermost first."""
    stack = []
    while translator is not None:
        stack.append((translator.f_code, translator.lineno))
        translator = getattr(translator, "parent", None)
    return stack


def current_stack() -> list[tuple[CodeType, int]]:
    """The code and line that Dynamo is tracing just now, innermost first."""
    convert = sys.modules.get("torch._dynamo.symbolic_convert")
    root = getattr(convert.tls, "current_tx", None) if convert else None
    return traced_stack(root and root.output.current_tx)


def is_graph_break(error: BaseException) -> bool:
    return isinstance(error, sys.modules["torch._dynamo.exc"].Unsupported)


def recompile_reasons(code: CodeType) -> list[str]:
    """The guards whose failure made Dynamo compile this code again."""
    failures = sys.modules["torch._dynamo.utils"].guard_failures
    return [str(getattr(failure, "reason", failure)) for failure in failures.get(code, ())]


def compilation_number() -> int:
    """How often the frame that is being compiled has been compiled before."""
    compilation = torch._guards.CompileContext.current_compile_id()
    return (compilation.frame_compile_id or 0) if compilation else 0


def plain_path(path: str) -> str:
    """A module's dotted name, without the levels that `torch.compile` and FSDP add."""
    return path.replace("._orig_mod", "").replace("._fsdp_wrapped_module", "")


def is_disabled(frame: FrameType | None) -> bool:
    """Whether this frame of a compiled call runs under `torch.compiler.disable`."""
    while frame is not None and frame.f_code.co_name != COMPILED_ENTRY:
        if frame.f_code.co_name == "_fn" and frame.f_globals.get("__name__") == "torch._dynamo.eval_frame":
            return True
        frame = frame.f_back
    return False
