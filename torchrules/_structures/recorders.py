"""A module's tables of hooks, and what those hooks keep their state in, such as a list of features.

Other code changes those while the module runs, so a transform lends its function the originals, with its own tensors
in them. Compiled code has only copies, and so may change neither.
"""

import collections
import contextlib
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torchrules._errors import RuleError
from torchrules._structures.kinds import KINDS
from torchrules._structures.layout import Branch, Layout, Node, contains
from torchrules._structures.tree import parts_by_path, rebuild
from torchrules._torch import reflection
from torchrules._torch.anatomy import is_hook_table
from torchrules._torch.containers import FORWARD_HOOK_TABLES

_MUTABLE = ("list", "deque", "dict", "object", "function")


def recorders_in(node: Node, is_behind_a_hook: bool = False) -> list[Branch]:
    """The parts that hooks keep their state in."""
    if not isinstance(node, Branch):
        return []
    # A function's defaults are not exchanged.
    has_defaults = node.kind == "function" and any("default" in step for step, _ in node.keys)
    found = [node] if is_behind_a_hook and node.kind in _MUTABLE and not has_defaults else []
    for (_, name), child in zip(node.keys, node.children):
        if isinstance(child, Branch) and node.kind == "module" and is_hook_table(name):
            found += [each for hook in child.children for each in recorders_in(hook, True)]
        elif isinstance(child, Branch):
            found += recorders_in(child, is_behind_a_hook)
    return found


@contextlib.contextmanager
def lending_recorders(
    layout: Layout, obj: object, leaves: Sequence[Tensor], built: dict[str, Any]
) -> Iterator[Any]:
    """Yield `rebuild` of the layout, but with the recorders of `obj` itself. Afterwards they get their tensors back."""
    originals = parts_by_path(layout.root, obj) if contains(layout.root, torch.nn.Module) else {}
    recorders = (
        {each.path: each for each in recorders_in(layout.root) if each.holds_tensors} if originals else {}
    )
    built.update({path: originals[path] for path in recorders})
    copy = rebuild(layout, leaves, built)
    pairs = [
        (old, rebuild(layout._replace(root=child), leaves, built))
        for path, node in recorders.items()
        for old, child in zip(_contents(node, built[path]), node.children)
    ]
    lent = [built[path] for path in recorders]
    modules = [
        (each, copy)
        for path, copy in built.items()
        if isinstance(each := originals.get(path), torch.nn.Module)
    ]
    _exchange(lent, {id(old): new for old, new in pairs if old is not new})
    try:
        with _following_hooks(modules):
            yield copy
    finally:
        _exchange(lent, {id(new): old for old, new in pairs if old is not new})


class _Mirror(collections.OrderedDict[int, Any]):
    """Stands for a module's `own` table of hooks, and makes each change in the table of that module's copy too."""

    def __init__(self, own: dict[int, Any], of_copy: dict[int, Any]) -> None:
        # Another thread may be transforming the same module.
        self.own: dict[int, Any] = own.own if isinstance(own, _Mirror) else own
        self.of_copy = of_copy
        for key, hook in self.own.items():
            super().__setitem__(key, hook)

    def __setitem__(self, key: int, hook: Any) -> None:
        super().__setitem__(key, hook)
        self.of_copy[key] = hook

    def __delitem__(self, key: int) -> None:
        super().__delitem__(key)
        self.of_copy.pop(key, None)

    def __reduce__(self) -> tuple[Any, ...]:
        return collections.OrderedDict, (list(self.items()),)


@contextlib.contextmanager
def _following_hooks(modules: list[tuple[Any, Any]]) -> Iterator[None]:
    """Have a forward hook that is put on one of the original modules, for a while, act on its copy."""
    mirrors = [
        (vars(original), name, _Mirror(vars(original)[name], vars(copy)[name]))
        for original, copy in modules
        for name in FORWARD_HOOK_TABLES
        if name in vars(copy) and vars(original)[name] is not vars(copy)[name]
    ]
    for attributes, name, mirror in mirrors:
        attributes[name] = mirror
    try:
        yield
        if any(mirror.keys() - mirror.own.keys() for _, _, mirror in mirrors):
            raise RuleError(
                "The function leaves a hook on a module of which it was given a copy.\n"
                "Register that hook before the call, or remove it again."
            )
    finally:
        for attributes, name, mirror in mirrors:
            attributes[name] = mirror.own


def recorded(layout: Layout, built: dict[str, Any]) -> list[tuple[Branch, list[Any]]]:
    """In compiled code, each recorder in a copy, with what it holds now."""
    return [(node, _contents(node, built[node.path])) for node in recorders_in(layout.root)]


def refuse_lost_records(
    built: dict[str, Any], before: list[tuple[Branch, list[Any]]], has_written: bool
) -> None:
    """Raise if the copy of a recorder has changed; or the original may have, as the function `has_written` outside."""
    for node, old in before:
        new = _contents(node, built[node.path])
        if has_written or len(old) != len(new) or not all(a is b for a, b in zip(old, new)):
            raise RuleError(
                f"The function may change the state of the hook at `{node.path}`, of which a compiled transform has "
                "only a copy.\nLeave the transform uncompiled, or have the function return what the hook records."
            )


def _contents(node: Branch, obj: Any) -> list[Any]:
    return list(KINDS[node.kind].split(obj)[1].values())  # type: ignore[index]


def _exchange(recorders: list[Any], replacements: dict[int, Any]) -> None:
    for each in recorders:
        if isinstance(each, (list, collections.deque, dict)):
            for key, value in list(each.items() if isinstance(each, dict) else enumerate(each)):
                if id(value) in replacements:
                    each[key] = replacements[id(value)]
        for cell in (each.__closure__ or ()) if inspect.isfunction(each) else ():
            with contextlib.suppress(ValueError):  # It is not assigned yet.
                cell.cell_contents = replacements.get(id(cell.cell_contents), cell.cell_contents)
        held = reflection.attributes(each).items()
        reflection.set_attributes(
            each, {name: replacements[id(v)] for name, v in held if id(v) in replacements}
        )
