"""The names that the user gave to things, from the outermost frame that holds them."""

import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from torchrules.diagnostics._record.sites import variables_of, whose_class, whose_file

_NAMED = (nn.Module, torch.Tensor, torch.optim.Optimizer)
_MOST_ITEMS = 200
_MOST_VISITS = 5_000


def named_objects(frames: Iterable[types.FrameType]) -> list[tuple[str, Any]]:
    """Modules, tensors and optimizers under the names that reach them, the best names first."""
    found: list[tuple[str, Any]] = []
    seen: set[int] = set()
    for frame in frames:
        if whose_file(frame.f_code.co_filename) != "user":
            continue
        with variables_of(frame) as variables:
            for namespace in (frame.f_globals, variables):
                if id(namespace) not in seen or namespace is not frame.f_globals:
                    seen.add(id(namespace))
                    found += _search(list(namespace.items()))
    return found


def name_in_frame(tensor: torch.Tensor, frame: types.FrameType) -> str | None:
    return next((name for name, each in named_objects([frame]) if each is tensor), None)


def _search(variables: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    waiting = [
        (type(value).__name__ if name == "self" else name, value, 0)
        for name, value in variables
        if isinstance(name, str) and not name.startswith(("_", "@", "."))
    ]
    found, seen = [], set()
    for name, value, depth in waiting:
        if id(value) in seen:
            continue
        seen.add(id(value))
        if issubclass(type(value), _NAMED):
            found.append((name, value))
        if depth < 3 and len(waiting) < _MOST_VISITS:
            waiting += [(name + step, member, depth + 1) for step, member in _members(value)]
    # A whole model names its layers better than a loop variable does, or a list made for an optimizer.
    return sorted(found, key=lambda entry: _rank(entry[1]))


def _rank(value: Any) -> tuple[int, int]:
    if not isinstance(value, nn.Module):
        return 2, 0
    return isinstance(value, nn.ModuleList | nn.ModuleDict), -sum(1 for _ in value.modules())


def _members(value: Any) -> Iterator[tuple[str, Any]]:
    cls = type(value)
    if cls in (list, tuple):
        yield from ((f"[{index}]", item) for index, item in enumerate(value[:_MOST_ITEMS]))
    elif issubclass(cls, dict) and len(value) <= _MOST_ITEMS:
        yield from (
            (f"[{key!r}]", item) for key, item in list(dict.items(value)) if isinstance(key, str | int)
        )
    elif _is_users_object(cls):
        attributes = object.__getattribute__(value, "__dict__")
        yield from ((f".{name}", item) for name, item in list(attributes.items()) if name[:1] != "_")


def _is_users_object(cls: type) -> bool:
    if not cls.__dictoffset__ or issubclass(cls, type | types.ModuleType | types.FunctionType | torch.Tensor):
        return False
    return cls is types.SimpleNamespace or whose_class(cls) == "user"
