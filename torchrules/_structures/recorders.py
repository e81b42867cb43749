"""The containers and objects that a module's hooks record in, such as a list of features.

Other code reads and clears those, so a transform gives its function the originals, with its own tensors in them.
"""

import collections
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from torchrules._errors import RuleError
from torchrules._structures.kinds import KINDS
from torchrules._structures.layout import Branch, Layout, Node
from torchrules._structures.tree import parts_by_path, rebuild
from torchrules._torch import reflection
from torchrules._torch.anatomy import is_hook_table

_MUTABLE = ("list", "deque", "dict", "object")


def recorders_in(node: Node, is_behind_a_hook: bool = False) -> list[Branch]:
    if not isinstance(node, Branch):
        return []
    found = [node] if is_behind_a_hook and node.kind in _MUTABLE else []
    for (_, name), child in zip(node.keys, node.children):
        if not isinstance(child, Branch):
            continue
        if node.kind != "module":
            found += recorders_in(child, is_behind_a_hook)
        else:
            hooks = child.children if is_hook_table(name, child.cls) else ()
            found += [each for hook in hooks for each in recorders_in(hook, True)] or recorders_in(child)
    return found


@contextlib.contextmanager
def lending_recorders(
    layout: Layout, obj: object, leaves: Sequence[Tensor], built: dict[str, Any]
) -> Iterator[Any]:
    """Yield `rebuild` of the layout, but with the recorders of `obj` itself. Afterwards they get their tensors back."""
    recorders = {each.path: each for each in recorders_in(layout.root) if each.holds_tensors}
    originals = parts_by_path(layout.root, obj) if recorders else {}
    built.update({path: originals[path] for path in recorders})
    copy = rebuild(layout, leaves, built)
    pairs = [
        (old, rebuild(layout._replace(root=child), leaves, built))
        for path, node in recorders.items()
        for old, child in zip(_contents(node, built[path]), node.children)
    ]
    lent = [built[path] for path in recorders]
    _exchange(lent, {id(old): new for old, new in pairs if old is not new})
    try:
        yield copy
    finally:
        _exchange(lent, {id(new): old for old, new in pairs if old is not new})


def recorded(layout: Layout, built: dict[str, Any]) -> list[tuple[Branch, list[Any]]]:
    """Each recorder in a copy, with what it holds now."""
    return [(node, _contents(node, built[node.path])) for node in recorders_in(layout.root)]


def refuse_lost_records(
    layout: Layout, built: dict[str, Any], before: list[tuple[Branch, list[Any]]]
) -> None:
    """Raise if a hook has written to the copy of a recorder, which is all that compiled code can give it."""
    for node, old in before:
        new = _contents(node, built[node.path])
        if len(old) != len(new) or not all(a is b for a, b in zip(old, new)):
            raise RuleError(
                f"A hook writes to `{layout.name}{node.path}`, of which a compiled transform has only a copy.\n"
                "Leave the transform uncompiled, or have the function return what the hook records."
            )


def _contents(node: Branch, obj: Any) -> list[Any]:
    return list(KINDS[node.kind].split(obj)[1].values())  # type: ignore[index]


def _exchange(recorders: list[Any], replacements: dict[int, Any]) -> None:
    for each in recorders:
        if isinstance(each, (list, collections.deque, dict)):
            for key, value in list(each.items() if isinstance(each, dict) else enumerate(each)):
                if id(value) in replacements:
                    each[key] = replacements[id(value)]
        held = reflection.attributes(each).items()
        reflection.set_attributes(
            each, {name: replacements[id(v)] for name, v in held if id(v) in replacements}
        )
