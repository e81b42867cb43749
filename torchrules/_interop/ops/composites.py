"""Seeing the ops inside torch's Python composites."""

import types
from typing import Any

import torch
from torch.nn import functional

from torchrules._interop.ops.spellings import dispatches


def _see_through(module: types.ModuleType) -> dict[Any, Any]:
    """Copies of the module's functions that go straight to their body, where a mode sees the ops."""
    checks = [name for name in vars(module) if name.startswith("has_torch_function")]
    namespace = {**vars(module), **dict.fromkeys(checks, _never)}
    copies = {}
    for function in vars(module).values():
        if dispatches(function) and function.__globals__ is vars(module):
            code, defaults = function.__code__, function.__defaults__
            copies[function] = types.FunctionType(code, namespace, None, defaults, function.__closure__)
            copies[function].__kwdefaults__ = function.__kwdefaults__
    return copies


def _never(*args: object) -> bool:
    return False


#: Torch hides a Python composite, such as attention or `normalize`, from the mode that handles it.
TRANSPARENT = {**_see_through(functional), **_see_through(torch.functional)}
