"""Searches the variables of the user's frames for modules, tensors and optimizers."""

import dis
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from torchrules._torch import dynamo_tracing
from torchrules.diagnostics._record.sites import is_users, site_at, variables_of, whose_class
from torchrules.diagnostics._record.stacks import Site

_NAMED = (nn.Module, Tensor, torch.optim.Optimizer)
_MOST_ITEMS = 200
_MOST_VISITS = 5_000


def named_objects(frames: Iterable[FrameType]) -> list[tuple[str, Any]]:
    """Modules, tensors and optimizers under the names that reach them, the best names first."""
    found: list[tuple[str, Any]] = []
    searched: set[int] = set()
    for frame in filter(is_users, frames):
        if id(frame.f_globals) not in searched:
            searched.add(id(frame.f_globals))
            found += _search(frame.f_globals)
        with variables_of(frame) as variables:
            if variables is not frame.f_globals:
                found += _search(variables)
    return found


def variable_name(tensors: list[Tensor], frames: Iterable[FrameType]) -> str | None:
    """The best name by which these frames reach one of the tensors."""
    return next((name for name, each in named_objects(frames) if id(each) in map(id, tensors)), None)


def assignment_of(tensor: Tensor, frames: Sequence[FrameType]) -> Site | None:
    """The line that last assigned to the variable which holds the tensor, in the outermost of these frames."""
    for frame in filter(is_users, reversed(frames)):
        names = [name for name, each in _held_by(frame) if each is tensor]
        variable = names[0].partition("[")[0].rpartition(".")[2] if names else None
        stores = [
            step.offset
            for step in (dis.get_instructions(frame.f_code) if variable else ())
            if step.offset < frame.f_lasti and step.opname.startswith("STORE_") and step.argval == variable
        ]
        for start, stop, line in frame.f_code.co_lines() if stores else ():
            if line and start <= stores[-1] < stop:
                return site_at(frame.f_code, line)
    return None


def holds_any(frame: FrameType, tensors: list[Tensor]) -> bool:
    """Whether a variable of this frame of the user's holds one of the tensors, itself or in a plain container."""
    found = _held_by(frame) if is_users(frame) else []
    return any("." not in name and id(each) in map(id, tensors) for name, each in found)


def _held_by(frame: FrameType) -> list[tuple[str, Any]]:
    with variables_of(frame) as variables:
        return _search(variables)


def _search(variables: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """The modules, tensors and optimizers within three steps of these variables, each with its expression."""
    waiting = [
        (type(value).__name__ if name == "self" else name, value, 0)
        for name, value in list(variables.items())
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


def _rank(value: Any) -> tuple[int, int, int]:
    """A sort key that puts the largest model first, then lists of modules, then tensors and optimizers."""
    if not isinstance(value, nn.Module):
        return 2, 0, 0
    paths = [f".{path}" for path, _ in value.named_modules()]
    layers = len({dynamo_tracing.plain_path(path) or "." for path in paths})
    # A model goes before the wrapper that compiles it.
    return isinstance(value, nn.ModuleList | nn.ModuleDict), -layers, len(paths)


def _members(value: Any) -> Iterator[tuple[str, Any]]:
    """The items of a container, or the attributes of an object of the user's, each with its index or name."""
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
