"""The insides of `nn.Module`, and torch's registry of container types."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils import _pytree

#: The attributes in which a module keeps its members, by what they are.
MEMBER_TABLES = {"_parameters": "parameter", "_buffers": "buffer", "_modules": "module"}
FORWARD_HOOK_TABLES = [name for name in vars(torch.nn.Module()) if name.startswith("_forward")]
#: Set by `module.compile()`. It is bound to the original, so a copy must go without.
COMPILED_CALL = "_compiled_call_impl"
#: The names of the frames from which torch calls a module's `forward`.
MODULE_CALLERS = frozenset({"_call_impl", "inner", "_slow_forward"})
MODULE_CALL = torch.nn.Module._call_impl.__code__
REGISTER = "torch.utils._pytree.register_pytree_node"


def is_compiled_module(cls: type) -> bool:
    """Whether such a module runs compiled code, which would not see a copy's parameters."""
    frames = sys.modules.get("torch._dynamo.eval_frame")
    return issubclass(cls, torch.jit.ScriptModule) or bool(frames and issubclass(cls, frames.OptimizedModule))


@contextlib.contextmanager
def after_module_calls(hook: Callable[[torch.nn.Module, Any, Any, Any], None]) -> Iterator[None]:
    """For a block, a global forward hook that also gets the keyword arguments."""
    with torch.nn.modules.module.register_module_forward_hook(hook, with_kwargs=True) as handle:
        try:
            yield
        finally:  # The handle leaves this behind, and the compiler would warn of it ever after.
            torch.nn.modules.module._global_forward_hooks_with_kwargs.pop(handle.id, None)


def members_of(module: torch.nn.Module) -> tuple[list[Any], list[Any]]:
    """The parameters in it and in its parts, wherever each appears; and their buffers and attributes."""
    parts = list(module.modules())
    parameters = [each for part in parts for each in part._parameters.values() if each is not None]
    return parameters, [each for part in parts for each in (*vars(part).values(), *part._buffers.values())]


def without_proxy(module: Any) -> Any:
    """The module itself. An export hands out proxies of them if the model uses any module twice."""
    tracer = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return module.get_base() if tracer and issubclass(type(module), tracer._AttrProxy) else module


def is_dynamos(module: str) -> bool:
    """Whether the Python module of this name is part of Dynamo, whose functions run compiled code."""
    return module.startswith("torch._dynamo")


def is_registered(cls: type) -> bool:
    return cls in _pytree.SUPPORTED_NODES


def split_registered(obj: object) -> tuple[list[Any], Any]:
    return _pytree.SUPPORTED_NODES[type(obj)].flatten_fn(obj)


def registered_names(obj: object) -> list[str | None] | None:
    """The attribute or key of each child, where the registration tells them."""
    with_keys = _pytree.SUPPORTED_NODES[type(obj)].flatten_with_keys_fn
    if with_keys is None:
        return None
    return [getattr(key, "name", getattr(key, "key", None)) for key, _ in with_keys(obj)[0]]


def join_registered(cls: type, children: Sequence[Any], context: Any) -> Any:
    if cls is torch.Size:  # Its registration gives a tuple.
        return torch.Size(children)
    return _pytree.SUPPORTED_NODES[cls].unflatten_fn(children, context)
