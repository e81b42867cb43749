"""Take the tensors out of any object, and build the same object around other tensors."""

import collections
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from torchrules._errors import RuleError
from torchrules._structures.appearance import is_frozen_parameter
from torchrules._structures.classes import classify, hides_tensors, reaches_tensors
from torchrules._structures.kinds import KINDS, REFERRING, has_bytes, is_table, referent
from torchrules._structures.layout import (
    Backlink,
    Branch,
    Constant,
    Layout,
    Leaf,
    Node,
    Original,
    holds_tensors,
    step_text,
)
from torchrules._torch.containers import REGISTER, without_proxy
from torchrules._torch.frames import traced_whole_or_not_at_all
from torchrules._torch.functorch import escaped_its_vmap
from torchrules._torch.reflection import identify, identify_each, untraced

_PLAIN = (Tensor, Parameter)
_LAZY = (torch.nn.UninitializedParameter, torch.nn.UninitializedBuffer)


@traced_whole_or_not_at_all
def flatten(
    obj: object, name: str, *, ties: bool = True, whole: Callable[[Any], bool] | None = None
) -> tuple[list[Tensor], Layout]:
    """The distinct tensors in `obj`, and a snapshot of all the rest. Paths start with `name`.

    With `ties=False` a tensor is a leaf each time it appears. That suits outputs, where each
    position has a cotangent of its own.

    A part for which `whole` is true is a constant, held by reference.
    """
    walk = _Flattening(name, ties, whole, [])
    root = walk.start(obj)
    # Weak references to parts that came later are followed in a second walk.
    finished = walk.finished
    inside = [each for each in walk.leading_out if each in finished and holds_tensors(finished[each][1])]
    if inside:
        walk = _Flattening(name, ties, whole, inside)
        root = walk.start(obj)
    return walk.leaves, Layout(name, root, tuple(walk.paths), tuple(walk.frozen), tuple(walk.tied))


@traced_whole_or_not_at_all
def rebuild(layout: Layout, leaves: Sequence[Any], built: dict[str, Any] | None = None) -> Any:
    """A new object like the flattened one, with these leaves. `built` is filled with its parts, by their paths."""
    return _build(layout.root, leaves, {} if built is None else built)


def parts_by_path(node: Node, obj: Any) -> dict[str, Any]:
    """The parts of `obj` that stand where the branches of `node` do."""
    if not isinstance(node, Branch):
        return {}
    found = {node.path: obj if node.original is None else node.original.value}
    split = KINDS[node.kind].split(obj) if node.keys and classify(type(obj)) == node.kind else None
    for key, child in zip(node.keys, node.children):
        found = {**parts_by_path(child, split[1].get(key) if split else None), **found}
    return found


def named_parts(layout: Layout, obj: Any) -> dict[str, Any]:
    """`parts_by_path`, with paths that start with the layout's name."""
    return {layout.name + path: part for path, part in parts_by_path(layout.root, obj).items()}


def leaf_paths(layout: Layout) -> list[str]:
    return [layout.name + path for path in layout.paths]


class _Flattening:
    def __init__(self, name: str, ties: bool, whole: Callable[[Any], bool] | None, inside: list[int]) -> None:
        self.name = name
        self.inside = inside
        self.whole = whole
        self.ties = ties
        self.leaves: list[Tensor] = []
        self.paths: list[str] = []
        self.frozen: list[bool] = []
        self.tied: list[int] = []
        # Each object is held beside its node, or a temporary's id could be used again.
        self.finished: dict[int, tuple[object, Node]] = {}
        # The enclosing objects: their path and kind, and how many referring kinds enclose them.
        self.open: dict[int, tuple[str, str, int]] = {}
        self.referrers = 0
        # The cyclic objects that have been searched for tensors.
        self.tensor_free: list[int] = []
        # The ids of what weak references lead to, where that has not been seen yet.
        self.leading_out: list[int] = []

    def start(self, obj: object) -> Node:
        try:
            return self.visit(obj, identify(obj, classify), "", "root")
        except RecursionError:
            raise self.cannot_rebuild("", type(obj).__name__, "it is nested too deeply") from None

    def visit(self, obj: Any, what: tuple[str, str, int], path: str, step: str) -> Node:
        kind, type_name, identity = what
        if kind == "atom":
            return Constant(type_name, obj)
        if kind == "tensor":
            return self.leaf(obj, identity, path, step)
        if self.whole is not None and self.whole(obj):
            return Constant(type_name, obj)
        if kind == "module" and not torch.compiler.is_dynamo_compiling():
            identity = id(obj := without_proxy(obj))
        if identity in self.finished:
            return self.repeat(self.finished[identity][1])
        if identity in self.open:
            return self.cycle(obj, type_name, identity, path)
        if kind in ("compiled", "sealed"):
            return self.uncopyable(obj, kind, type_name, path)
        if kind == "weak" and self.leads_out(obj):
            return Constant(type_name, obj)
        node = self.branch(obj, "table" if is_table(obj) else kind, type_name, identity, path)
        if kind != "tuple" and (self.ties or not holds_tensors(node)):
            self.finished[identity] = obj, node
        return node

    def uncopyable(self, obj: object, kind: str, type_name: str, path: str) -> Node:
        if kind == "compiled":
            raise RuleError(
                f"`{self.name}{path}` is a compiled module ({type_name}), which cannot be rebuilt around "
                "other tensors.\nPass the module that it was compiled from, and compile the caller instead."
            )
        is_inward = issubclass(type(obj), weakref.ref) and not self.leads_out(obj)
        if untraced(hides_tensors, obj) or (is_inward and untraced(reaches_tensors, referent(obj))):
            raise self.cannot_rebuild(path, type_name, "it holds tensors and cannot be copied")
        return Constant(type_name, obj)

    def leads_out(self, weak: object) -> bool:
        """Whether it refers to no part that is known so far."""
        target = identify(referent(weak), classify)[2]
        if target in self.open or target in self.finished or target in self.inside:
            return False
        self.leading_out.append(target)
        return True

    def leaf(self, tensor: Tensor, identity: int, path: str, step: str) -> Node:
        if identity in self.finished:
            node = self.repeat(self.finished[identity][1])
        elif type(tensor) not in _PLAIN and isinstance(tensor, _LAZY):
            raise RuleError(
                f"`{self.name}{path}` belongs to a lazy module that has not been initialised.\n"
                "Call the module once beforehand."
            )
        elif path and not torch.compiler.is_dynamo_compiling() and escaped_its_vmap(tensor):
            return Constant("Tensor", tensor)  # An earlier call stored it, and the next can only replace it.
        else:
            node = Leaf(len(self.leaves))
            self.leaves.append(tensor)
            self.paths.append(path)
            self.frozen.append(is_frozen_parameter(tensor))
            if self.ties:
                self.finished[identity] = tensor, node
        if step == "buffer" and isinstance(node, Leaf) and not tensor.requires_grad:
            self.frozen[node.number] = True
        return node

    def repeat(self, node: Node) -> Node:
        if isinstance(node, Leaf) and node.number not in self.tied:
            self.tied.append(node.number)
        elif isinstance(node, Branch) and node.holds_tensors:
            for child in node.children:
                self.repeat(child)
        return node

    def branch(self, obj: Any, kind: str, type_name: str, identity: int, path: str) -> Node:
        split = KINDS[kind].split(obj)
        if split is None:
            return Constant(type_name, obj)
        context, parts = split
        refers = kind in REFERRING
        self.open[identity] = path, kind, self.referrers
        self.referrers += refers
        children: list[Node] = []
        holds = False
        for (key, part), what in zip(parts.items(), identify_each(list(parts.values()), classify)):
            if what[0] == "atom":  # The commonest case, and each call costs Dynamo a millisecond.
                children.append(Constant(what[1], part))
            elif what[0] == "tensor":
                children.append(self.leaf(part, what[2], path + step_text(key), key[0]))
                holds = True
            else:
                children.append(self.visit(part, what, path + step_text(key), key[0]))
                holds = holds or holds_tensors(children[-1])
        self.referrers -= refers
        del self.open[identity]

        if holds and kind == "set":
            raise self.cannot_rebuild(path, type_name, "the tensors in a set have no order")
        keeps = not holds and kind not in ("tuple", "module", "weak")
        original = Original(obj) if keeps and not torch.compiler.is_dynamo_compiling() else None
        cls = None if refers else type(obj)
        return Branch(kind, cls, context, path, tuple(parts), tuple(children), holds, original)

    def cycle(self, obj: object, type_name: str, identity: int, path: str) -> Node:
        target, kind, referrers = self.open[identity]
        # Users cannot mend a cycle of torch's own, such as that between a transform and its inverse.
        is_torchs = kind == "object" and type(obj).__module__.startswith("torch.")
        if is_torchs or kind == "module" or (KINDS[kind].allocates and self.referrers > referrers):
            return Backlink(target)
        if identity not in self.tensor_free and untraced(reaches_tensors, obj):
            if type(obj) is collections.OrderedDict and self.referrers > referrers:
                return Backlink(target)
            raise self.cannot_rebuild(
                path, type_name, f"it is `{self.name}{target}` again, which makes a cycle"
            )
        self.tensor_free.append(identity)
        return Constant(type_name, obj)

    def cannot_rebuild(self, path: str, type_name: str, reason: str) -> RuleError:
        return RuleError(
            f"`{self.name}{path}` ({type_name}) cannot be rebuilt around other tensors: {reason}.\n"
            f"Register its class, or the class that holds it, with {REGISTER}(cls, flatten, unflatten), "
            "or pass its tensors on their own."
        )


def _build(node: Node, leaves: Sequence[Any], built: dict[str, Any]) -> Any:
    if not isinstance(node, Branch):
        if isinstance(node, Backlink):
            return built[node.path]
        return leaves[node.number] if isinstance(node, Leaf) else node.value
    if node.path in built:
        return built[node.path]
    if node.original is not None and is_like(node, node.original.value, []):
        obj = node.original.value
    else:
        kind = KINDS[node.kind]
        blank = built[node.path] = kind.allocate(node.cls)
        parts = {}
        for key, child in zip(node.keys, node.children):
            if isinstance(child, Leaf):
                parts[key] = leaves[child.number]
            else:
                parts[key] = child.value if isinstance(child, Constant) else _build(child, leaves, built)
        obj = kind.join(blank, node.cls, node.context, parts)
    built[node.path] = obj
    return obj


def is_like(node: Node, obj: Any, leaves: list[Tensor]) -> bool:
    """Whether the node describes the object. Its tensors, none of them frozen, are then in `leaves`, once a place."""
    if not isinstance(node, Branch):
        return isinstance(node, Constant) and node.value is obj
    if node.kind == "table" and type(obj) is node.cls:
        now = KINDS["table"].split(obj)[0]  # type: ignore[index]
        return all(len(a) == len(b) and all(map(operator.is_, a, b)) for a, b in zip(node.context, now))
    if node.cls not in (type(obj), None) or classify(type(obj)) != node.kind:
        return False
    if node.kind == "array" and node.context[2] is not None:
        return (obj.dtype, obj.shape) == node.context[:2] and has_bytes(obj, node.context[2])
    if not node.keys and node.cls in (set, list, dict):  # Every module has one.
        return not obj
    context, parts = KINDS[node.kind].split(obj) or (None, {})
    if (context, tuple(parts)) != (node.context, node.keys):
        return False
    for child, part in zip(node.children, parts.values()):
        if type(child) is Leaf and (type(part) is Tensor or (type(part) is Parameter and part.requires_grad)):
            leaves.append(part)
        elif not is_like(child, part, leaves):
            return False
    return True
