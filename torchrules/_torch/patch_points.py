"""The private places in torch that the doctor patches, each as an owner and an attribute, or knows by sight."""

import sys
from typing import Any

import torch
from torch.autograd import function
from torch.nn.modules import module

from torchrules._torch.eager import FUNC_MODULE, SingleLevelFunction

Point = tuple[Any, str]

#: The engine, which is beneath both `backward` and `grad`, and which some trainers call directly.
ENGINE: Point = torch.autograd.Variable, "_execution_engine"

#: Until torch 2.14 `Function.apply` is Python, and ends in its base by `super()`, so earlier aliases do too.
SEES_EARLIER_ALIASES = isinstance(vars(function.Function)["apply"], classmethod)
APPLY: Point = SingleLevelFunction if SEES_EARLIER_ALIASES else function.Function, "apply"
#: Where `Function.apply` goes instead under `torch.func`.
TRANSFORMED_APPLY: Point = function, "custom_function_call"
#: `torch.func`'s call of the engine, which it skips when the output has no graph.
FUNC_GRAD: Point = FUNC_MODULE, "_autograd_grad"

#: Modules of torch, by name, that the doctor treats specially when it meets their frames.
TRANSFORM_FILES = ("torch/_functorch/", "torch/autograd/functional.py")
#: The file of the function that `no_grad()` and its kin put around one they decorate. Its name varies.
GRAD_MODE_DECORATOR_FILE = torch.no_grad()(lambda: None).__code__.co_filename
#: The function that copies a state dict into one module.
STATE_LOADER = torch.nn.Module._load_from_state_dict.__name__
#: The function that copies a parameter. Unlike a plain tensor's, it does not show a mode the copy as one op.
PARAMETER_COPIER = torch.nn.Parameter.__deepcopy__.__code__
#: How the files of `GradScaler` and `ShardedGradScaler` end.
SCALER_FILES = "grad_scaler.py"
#: The file of `clip_grad_norm_` and its kin, and the functions in it that clip.
CLIPPING_FILE = torch.nn.utils.clip_grad.__file__
CLIPPERS = frozenset({"clip_grad_norm_", "clip_grad_value_", "_clip_grads_with_norm_"})


def averaging_of(wrapper: Any) -> tuple[tuple[int, ...], bool, frozenset[str]]:
    """A `DistributedDataParallel`'s ranks, whether it has a communication hook, and the names that it ignores."""
    group = wrapper.process_group
    is_alive = (
        torch.distributed.is_initialized() and group in torch.distributed.distributed_c10d._world.pg_map
    )
    ranks = tuple(torch.distributed.get_process_group_ranks(group)) if is_alive else ()
    return ranks, bool(wrapper._comm_hooks), frozenset(wrapper.parameters_to_ignore)


def hands_on_copies(cls: type) -> bool:
    """Whether this is the Function that `DistributedDataParallel` passes a model's outputs through."""
    return cls is torch.nn.parallel.distributed._DDPSink


def native_apply(cls: Any) -> Any:
    return super(SingleLevelFunction, cls).apply


def has_plain_backward(cls: Any) -> bool:
    """Whether all that a node of this Function does in a backward pass is to call `cls.backward`."""
    return cls.vjp is function.Function.vjp and not getattr(cls, "boxed_grads_call", False)


def is_torchs_dispatch(method: Any) -> bool:
    """Whether this method of a node is still the one with which torch finds the Function's derivative."""
    return getattr(method, "__globals__", None) is vars(function)


def forward_hooks(of: torch.nn.Module) -> list[Any]:
    return [*of._forward_pre_hooks.values(), *of._forward_hooks.values()]


def has_own_call(of: torch.nn.Module) -> bool:
    """Whether calling the module bypasses `Module.__call__`, or runs compiled code."""
    call = next(vars(cls)["__call__"] for cls in type(of).__mro__ if "__call__" in vars(cls))
    return call is not vars(module.Module)["__call__"] or isinstance(of, torch.jit.ScriptModule)


def is_program(of: torch.nn.Module) -> bool:
    """Whether the module runs a graph that `torch.export` or `torch.fx` recorded."""
    unflatten = sys.modules.get("torch.export.unflatten")
    return isinstance(of, torch.fx.GraphModule) or (
        unflatten is not None and isinstance(of, unflatten.InterpreterModule)
    )


def script_like_warn(function: Any) -> None:
    """Have TorchScript, which knows `warnings.warn` by identity, take `function` for it too."""
    if builtins := sys.modules.get("torch.jit._builtins"):
        builtins._register_builtin(function, "aten::warn")
