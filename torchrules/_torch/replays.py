"""The places whose forward code will run again in backward, and the modes that it then runs under."""

import contextlib
import os
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint

from torchrules._torch import saved_hooks
from torchrules._torch.compiler import tracing
from torchrules._torch.dynamo import graph_being_built
from torchrules._torch.eager import function_mode_active, tangents_enabled
from torchrules._torch.frames import never_compile
from torchrules._torch.patch_points import TRANSFORMED_APPLY
from torchrules._torch.reflection import symbolically

#: Differs between backward passes, and is -1 outside them.
backward_pass = torch._C._current_graph_task_id
#: The state of one checkpoint that is not reentrant.
CheckpointFrame = checkpoint._CheckpointFrame
#: An op that takes functions.
HigherOrderOperator = torch._ops.HigherOrderOperator

_REENTRANT = f"{checkpoint.CheckpointFunction.__name__}Backward"
_RUNS_GRAPHS = os.path.join("_aot_autograd", "runtime_wrappers.py")
_TRACES_AND_RUNS_GRAPHS = os.path.join("_functorch", "aot_autograd.py")


def active_modes() -> list[Any]:
    return torch.overrides._get_current_function_mode_stack()  # type: ignore[no-any-return]


def is_compile_region(op: Any) -> bool:
    """Whether the op calls a `nested_compile_region`, which is its first argument."""
    return op is getattr(torch.ops.higher_order, "invoke_subgraph", None)


def applies_function(op: Any) -> bool:
    """Whether the op applies an `autograd.Function` under a transform."""
    return bool(op.name() == TRANSFORMED_APPLY[1])


def dispatch(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run a higher-order op without offering it to the modes, which then see the ops inside it."""
    keys = torch._ops._compute_keyset(args, kwargs, op.non_fallthrough_keys)
    return op.dispatch(keys.highestPriorityTypeId(), *args, **kwargs)


def call_under(mode: TorchFunctionMode, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function under a mode, from that mode's own handler, during which torch has set it aside."""
    if torch.compiler.is_dynamo_compiling():
        symbolically("push_mode", mode)
    else:
        TorchFunctionMode.__enter__(mode)
    try:
        return function(*args, **kwargs)
    finally:
        if torch.compiler.is_dynamo_compiling():
            symbolically("pop_mode")
        else:
            TorchFunctionMode.__exit__(mode, None, None, None)


def frames() -> Iterator[types.FrameType]:
    frame: types.FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def inlined_code() -> list[types.CodeType]:
    """What Dynamo is inside of, at this point of its trace."""
    return [tracer.f_code for tracer in graph_being_built()._current_tx]


def runs_compiled_graph(frame: types.FrameType) -> bool:
    """Whether the frame is running a compiled graph. The caller's modes had their say on it when it was traced."""
    file = frame.f_code.co_filename
    # A backend may run Dynamo's graph as it is.
    is_dynamos = file.startswith("<eval_with_key>") and hasattr(
        frame.f_locals.get("self"), "compile_subgraph_reason"
    )
    is_running = file.endswith(_RUNS_GRAPHS) or (file.endswith(_TRACES_AND_RUNS_GRAPHS) and not tracing())
    return (is_dynamos or is_running) and not torch.compiler.is_exporting()


def open_sites() -> list[Any]:
    """Each checkpoint, and the node of each `autograd.Function`, whose forward this thread is inside.

    Only the nodes that were made under a mode count, and only after `note_new_nodes`.
    """
    return [*_open_frames(), *_open_nodes()]


def open_checkpoints() -> list[Any]:
    """Each of torch's checkpoints, or copy of its reentrant one, whose first run this thread is inside."""
    nodes = [] if tangents_enabled() else _contexts_in_frames()  # A Function's forward switches tangents off.
    return [*_open_frames(), *filter(_is_reentrant, nodes)]


def _is_reentrant(node: Any) -> bool:
    return type(node).__name__ == _REENTRANT and hasattr(node, "run_function")


class _Nodes(threading.local):
    made: list[weakref.ref[Any]] = []


_nodes = _Nodes()


def note_new_nodes() -> None:
    """From now on, note each Function's node as it is made. A `forward` with `setup_context` never holds its own."""
    if "__init__" not in vars(BackwardCFunction):
        BackwardCFunction.__init__ = never_compile(_note_node, nor_callees=True)  # type: ignore[method-assign]


def _note_node(node: Any) -> None:
    if function_mode_active():
        _nodes.made = [*map(weakref.ref, _open_nodes()), weakref.ref(node)]


def open_reentrant_nodes() -> list[Any]:
    return list(filter(_is_reentrant, _open_nodes())) if _nodes.made else []


def _open_nodes() -> list[Any]:
    nodes = [node for each in _nodes.made if (node := each()) is not None and _awaits_outputs(node)]
    _nodes.made = list(map(weakref.ref, nodes))
    return nodes


def _awaits_outputs(node: Any) -> bool:
    try:
        return not node._input_metadata
    except RuntimeError:  # Its graph is gone.
        return False


def _open_frames() -> list[Any]:
    with saved_hooks.set_aside() as hooks:
        return [value for pack, _ in hooks for value in _captured(pack) if isinstance(value, CheckpointFrame)]


def _contexts_in_frames() -> list[Any]:
    nodes = []
    for frame in frames():
        code = frame.f_code
        if code.co_name == "forward" and code.co_argcount and code.co_varnames[0] != "self":
            first = [frame.f_locals.get(name) for name in code.co_varnames[:2]]
            nodes += [value for value in first if isinstance(value, BackwardCFunction)]
    return nodes


def _captured(hook: Any) -> list[Any]:
    if getattr(hook, "__module__", None) != checkpoint.__name__:
        return []
    return [cell.cell_contents for cell in hook.__closure__ or ()]


def replay_under(site: Any, make_mode: Callable[[], TorchFunctionMode]) -> None:
    """Have the site's part of the backward pass run under a new mode."""
    if isinstance(site, BackwardCFunction):

        def enter(cotangents: Any) -> None:
            make_mode().__enter__()  # The engine restores the stack of modes after each node.

        with contextlib.suppress(RuntimeError):  # Without a graph there is no backward.
            site.register_prehook(enter)
    else:
        recompute_within(site, make_mode)


def recompute_within(site: Any, make_context: Callable[[], contextlib.AbstractContextManager[Any]]) -> None:
    """Have a checkpoint recompute inside a new context."""
    name = "recompute_fn" if isinstance(site, CheckpointFrame) else "run_function"
    recompute = getattr(site, name)

    def within(*args: Any, **kwargs: Any) -> Any:
        with make_context():
            return recompute(*args, **kwargs)

    setattr(site, name, within)
