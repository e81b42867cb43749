"""The patches on the rest of training: backward passes, optimizers, grad modes, parameters and modules."""

import functools
import os
import sys
import threading
import types
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from torchrules._rule.base import Rule
from torchrules._torch import checkpoints, patch_points
from torchrules._torch.eager import Engine
from torchrules._torch.frames import never_compile
from torchrules._torch.op_mode import frames_added_at
from torchrules.diagnostics._record.patches import listener
from torchrules.diagnostics._record.patches.listener import around, begin, end
from torchrules.diagnostics._record.patches.patch import Patch

Pause = Callable[[], AbstractContextManager[None]]

#: In evaluation these take a fast path with other numerics, unless a function mode is active.
_FUSED_MODULES = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
_PATCHES = os.path.dirname(__file__) + os.sep
_PARAMETERS = nn.Module.parameters.__code__
_OPTIMIZER_FILE = torch.optim.Optimizer.__init__.__code__.co_filename


def _wrap_engine(engine: Any) -> Any:
    original = engine.run_backward

    @never_compile
    def run_backward(*args: Any, **kwargs: Any) -> Any:
        follower = listener.sole_follower
        if (
            follower
            and len(args) > 4
            and kwargs.get("accumulate_grad")
            and follower.takes_as_routine(args[0])
        ):
            try:
                result = original(*args, **kwargs)
            except BaseException as error:
                follower.routine_backward(args, error)
                raise
            follower.routine_backward(args, None)
            return result
        # Torch passes the first five by position.
        roots, _, retain, create_graph, inputs = args[:5] if len(args) > 4 else _by_name(*args, **kwargs)
        endings = begin("backward", roots, inputs, kwargs.get("accumulate_grad", False), create_graph, retain)
        result = around(endings, original, *args, **kwargs)
        for finished in listener.after_backward:
            finished()
        return result

    return type("Engine", (Engine,), {"run_backward": staticmethod(run_backward)})()


def _by_name(
    tensors: Any, grad_tensors: Any, keep_graph: bool, create_graph: bool, inputs: Any = (), **_: Any
) -> tuple[Any, ...]:
    """The engine's first five arguments, from a call that names them."""
    return tensors, grad_tensors, keep_graph, create_graph, inputs


def engine_patch() -> Patch:
    """The patch that announces each backward pass. It stays in place while compiled code runs."""
    return Patch(patch_points.ENGINE, _wrap_engine)


def _before(point: tuple[Any, str], announce: Callable[..., Any]) -> Patch:
    """A patch that first calls `announce` with the same arguments, and afterwards any endings that it returned."""

    def wrap(original: Any) -> Any:
        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            endings = announce(*args, **kwargs)
            return around(endings, original, *args, **kwargs) if endings else original(*args, **kwargs)

        return never_compile(patched)

    never_compile(announce, nor_callees=True)
    return Patch(point, wrap)


def _wrap_grad_mode(original: Any) -> Any:
    @never_compile
    def set_mode(self: Any, mode: bool) -> None:
        # Optimizers turn it off for every step, and always restore it.
        if not mode and (caller := sys._getframe(1)).f_code.co_filename != _OPTIMIZER_FILE:
            begin("grad_mode_off", caller, False)
        original(self, mode)

    return set_mode


def _wrap_zero_grad(original: Any) -> Any:
    @functools.wraps(original)
    def zero_grad(self: Any, *args: Any, **kwargs: Any) -> Any:
        endings = begin("zero_grad", self)
        return (
            around(endings, original, self, *args, **kwargs) if endings else original(self, *args, **kwargs)
        )

    return never_compile(zero_grad)


def _wrap_named_parameters(original: Any) -> Any:
    @functools.wraps(original)
    def named_parameters(self: Any, *args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1)
        begin("parameters_listed", caller.f_back if caller.f_code is _PARAMETERS else caller)
        return original(self, *args, **kwargs)

    return never_compile(named_parameters)


def _inference_mode_entered(context: Any) -> None:
    if context.mode:
        begin("grad_mode_off", sys._getframe(2), True)


def _func_grad(outputs: Any, inputs: Any, *_: Any, **__: Any) -> None:
    """Announce the pass that `torch.func.grad` skips when its output has no graph."""
    if not any(output.requires_grad for output in outputs):
        end(begin("backward", outputs, inputs, False, False, False), [None] * len(inputs), None)


def _scaling(scaler: Any, *_: Any, **__: Any) -> None:
    if scaler.is_enabled():
        begin("scaling")


def _scaler_step(scaler: Any, optimizer: Any = None, *_: Any, **__: Any) -> None:
    if scaler.is_enabled() and isinstance(optimizer, torch.optim.Optimizer):
        begin("scaler_step", optimizer)
        begin("unscaling", optimizer)


def _unscaling(scaler: Any, optimizer: Any) -> None:
    if scaler.is_enabled() and isinstance(optimizer, torch.optim.Optimizer):
        begin("unscaling", optimizer)


def _registering(module: nn.Module, name: str, parameter: Any) -> None:
    begin("registered", module, name, parameter)


def _wrap_add_param_group(original: Any) -> Any:
    @functools.wraps(original)
    def add_param_group(self: Any, param_group: Any) -> None:
        original(self, param_group)
        begin("optimizer_extended", self)

    return add_param_group


def _wrap_parameter(original: Any) -> Any:
    def new(cls: Any, data: Any = None, requires_grad: bool = True) -> Any:
        parameter = original.__func__(cls, data, requires_grad)
        begin("wrapped", data, parameter)
        return parameter

    return staticmethod(new)


def _wrap_variable(_: None) -> Any:
    def call(cls: Any, *args: Any, **kwargs: Any) -> Any:
        variable = type.__call__(cls, *args, **kwargs)
        begin("wrapped", args[0] if args else None, variable)
        return variable

    return call


class GlobalHooks:
    """Torch's global hooks, with the interface of a `Patch`."""

    def __init__(self) -> None:
        self._handles: list[Any] = []

    def apply(self) -> None:
        if not self._handles:
            self._handles = [
                register_optimizer_step_pre_hook(_before_step),
                register_optimizer_step_post_hook(_after_step),
                nn.modules.module.register_module_parameter_registration_hook(_registering),
            ]

    def undo(self) -> None:
        while self._handles:
            self._handles.pop().remove()


class _Stepping(threading.local):
    def __init__(self) -> None:
        #: The endings of the steps under way, by optimizer, since one may step another inside its own step.
        self.endings: dict[int, Any] = {}


_stepping = _Stepping()


def _before_step(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    endings = begin("step", optimizer, callable(args[1] if len(args) > 1 else kwargs.get("closure")))
    if endings:
        _stepping.endings[id(optimizer)] = endings


def _after_step(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if _stepping.endings:
        end(_stepping.endings.pop(id(optimizer), []), optimizer, None)


def _fused_patch(cls: type, pause_ops: Pause) -> Patch:
    """A patch that keeps the op mode off while a module may take its fused path, which a mode would disable."""

    def wrap(original: Any) -> Any:
        def may_fuse(module: Any) -> bool:
            return not (torch.is_grad_enabled() and any(p.requires_grad for p in module.parameters()))

        def run(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            endings = begin("module", module, (*args, *kwargs.values()), True)
            with pause_ops():
                return around(endings, original, module, *args, **kwargs)

        def patched(self: Any, *args: Any, **kwargs: Any) -> Any:
            if self.training or not may_fuse(self):
                return original(self, *args, **kwargs)
            return run(self, args, kwargs)

        # TorchScript compiles the original's source, in the globals of the function that it finds.
        forward = types.FunctionType(patched.__code__, original.__globals__, closure=patched.__closure__)
        return functools.wraps(original)(forward)

    return Patch((cls, "forward"), wrap)


def _wrap_warn(original: Any) -> Any:
    @functools.wraps(original)
    def warn(message: Any, category: Any = None, stacklevel: int = 1, *args: Any, **kwargs: Any) -> None:
        """Count `stacklevel` in the frames that would be there without the doctor."""
        frame: FrameType | None = sys._getframe(1)
        level, wanted, added = 1, max(stacklevel, 1), 0
        while wanted and frame is not None:
            added = added or frames_added_at(frame) or frame.f_code.co_filename.startswith(_PATCHES)
            wanted, added = (wanted, added - 1) if added else (wanted - 1, 0)
            level, frame = level + 1, frame.f_back
        level += wanted
        if skipped := kwargs.get("skip_file_prefixes"):  # Python then counts only the frames outside them.
            level = max(stacklevel, 2) + (not sys._getframe(1).f_code.co_filename.startswith(skipped))
        original(message, category, level, *args, **kwargs)

    patch_points.script_like_warn(warn)
    return never_compile(warn, nor_callees=True)


def _wrap_export(hide: Pause) -> Callable[[Any], Any]:
    def wrap(original: Any) -> Any:
        @functools.wraps(original)
        def export(*args: Any, **kwargs: Any) -> Any:
            endings = begin("exported")
            with hide():
                return around(endings, original, *args, **kwargs)

        return export

    return wrap


def training_patches(pause_ops: Pause, hide: Pause) -> list[Patch | GlobalHooks]:
    """The patches that are cheap enough to stay for the whole run. They leave while compiled code runs."""
    optimizer = torch.optim.Optimizer
    return [
        GlobalHooks(),
        Patch((warnings, "warn"), _wrap_warn),
        Patch((optimizer, "add_param_group"), _wrap_add_param_group),
        Patch((optimizer, "zero_grad"), _wrap_zero_grad),
        Patch((nn.Module, "zero_grad"), _wrap_zero_grad),
        Patch((nn.Module, "named_parameters"), _wrap_named_parameters),
        _before(
            (nn.parallel.DistributedDataParallel, "__init__"),
            lambda self, *_, **__: begin("replicating", self),
        ),
        _before((torch.amp.GradScaler, "scale"), _scaling),
        _before((torch.amp.GradScaler, "step"), _scaler_step),
        _before((torch.amp.GradScaler, "unscale_"), _unscaling),
        Patch((torch.set_grad_enabled, "__init__"), _wrap_grad_mode),
        _before((torch.inference_mode, "__enter__"), _inference_mode_entered),
        _before((torch.autograd.forward_ad, "enter_dual_level"), lambda: begin("forward_mode")),
        _before((torch.utils, "swap_tensors"), lambda t1, t2: begin("swapping", t1, t2)),
        _before(patch_points.FUNC_GRAD, _func_grad),
        Patch((nn.Parameter, "__new__"), _wrap_parameter),
        Patch((type(torch.autograd.Variable), "__call__"), _wrap_variable),
        Patch((torch.export, "export"), _wrap_export(hide)),
        *(_fused_patch(cls, pause_ops) for cls in _FUSED_MODULES),
    ]


def _wrap_module(original: Any) -> Any:
    @functools.wraps(original)
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return around(begin("module", self, args, False), original, self, *args, **kwargs)

    return never_compile(call)


def _wrap_class_attributes(_: None) -> Any:
    def getattribute(cls: type, name: str) -> Any:
        if name == "forward":
            begin("forward_fetched", cls, sys._getframe(1))
        return type.__getattribute__(cls, name)

    return never_compile(getattribute)


def tracing_patches() -> list[Patch]:
    """The patches that cost too much to stay between traced passes."""
    return [
        Patch((nn.Module, "__call__"), _wrap_module),
        # Given no parameters, these run no op by which the tracer could tell.
        *(
            _before((nn.utils, name), lambda *_, **__: begin("clipping"))
            for name in ("clip_grads_with_norm_", "clip_grad_value_")
        ),
        _before(checkpoints.NEW_FRAME, lambda frame, *_, **__: begin("checkpoint", frame)),
        *(
            Patch((type(base), "__getattribute__"), _wrap_class_attributes)
            for base in (torch.autograd.Function, Rule)
        ),
    ]
