"""A function of structures, as torch.func needs it: from the tensors that it differentiates to tensors."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from types import BuiltinMethodType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchrules._errors import RuleError
from torchrules._structures.appearance import as_subclass, posing_as, subclass_of
from torchrules._structures.classes import tensors_within
from torchrules._structures.dtypes import is_inexact
from torchrules._structures.keys import identities_of, keys_in
from torchrules._structures.layout import Branch, Constant, contains, walk
from torchrules._structures.matching import leaves_like, mark_as_total
from torchrules._structures.recorders import lending_recorders, recorded, refuse_lost_records
from torchrules._structures.tree import flatten, leaf_paths, parts_by_path, rebuild
from torchrules._torch.dynamo import count_pending_writes
from torchrules._torch.functorch import without_dead_wrappers
from torchrules._torch.reads import with_reads
from torchrules._torch.reflection import untraced

_WITH_CODE = ("module", "object", "function", "method")


class Argument:
    """One argument, taken apart. `active` numbers the leaves that are differentiated."""

    def __init__(self, obj: object, name: str, *, differentiated: bool = True) -> None:
        self.obj = obj
        self.held, self.layout = flatten(obj, name)
        # A module may hold what it stored under an earlier transform.
        self.leaves = self.held if is_dynamo_compiling() else list(map(without_dead_wrappers, self.held))
        self.active = [
            number
            for number, leaf in enumerate(self.leaves)
            if differentiated and is_inexact(leaf) and not self.layout.frozen[number]
        ]
        #: Its keys, where a copy could part from them.
        self._keys: list[Any] | None = None
        if self.active and isinstance(self.layout.root, Branch) and not is_dynamo_compiling():
            self._keys = keys_in(self.layout.root)
            self._refuse_own_keys(self._keys)

    def _refuse_own_keys(self, keys: list[Any]) -> None:
        known = identities_of(keys)
        for path, leaf in zip(self.paths(), self.primals()) if known else ():
            if id(leaf) in known:
                raise RuleError(
                    f"`{self.layout.name}` knows `{path}` by its identity, as a key or an id, but a transform "
                    "works on a stand-in for it.\nKey that table by name, or keep the value on the tensor."
                )

    def primals(self) -> list[Tensor]:
        return [self.leaves[number] for number in self.active]

    def paths(self) -> list[str]:
        paths = leaf_paths(self.layout)
        return [paths[number] for number in self.active]

    def replaceable(self) -> list[Tensor]:
        """The tensors that the argument's own code may put others in place of, as a hook does its features."""
        pairs = zip(self.held, self.layout.frozen)
        found = [leaf for leaf, is_frozen in pairs if not (is_frozen or isinstance(leaf, torch.nn.Parameter))]
        nodes = walk(self.layout.root) if found else []
        return found if any(isinstance(node, Branch) and node.kind in _WITH_CODE for node in nodes) else []

    def left_behind(self) -> list[tuple[str, Tensor]]:
        """With their paths, the primals that a copy still reaches as they are, by a key or a built-in method."""
        if self._keys is None:
            return []
        constants = (node.value for node in walk(self.layout.root) if type(node) is Constant)
        ways = [each for each in self._keys if type(each) not in (str, int)]
        ways += [each for each in constants if type(each) is BuiltinMethodType]
        reached = set(map(id, tensors_within(ways))) if ways else ()
        return (
            [pair for pair in zip(self.paths(), self.primals()) if id(pair[1]) in reached] if reached else []
        )

    def around(self, primals: Sequence[Tensor]) -> Any:
        """A copy for the function to use. Its buffers and counters are copies too: functions update those."""
        return rebuild(self.layout, self.leaves_around(primals))

    def leaves_around(self, primals: Sequence[Tensor]) -> list[Tensor]:
        given = dict(zip(self.active, primals))
        leaves = [
            posing_as(leaf, given[at]) if at in given else _private_copy(leaf)
            for at, leaf in enumerate(self.leaves)
        ]
        if not is_dynamo_compiling() and any(map(vars, leaves)):
            # An attribute of one tensor may be another of them, as a weight's scale is.
            new = {id(old): each for old, each in zip(self.leaves, leaves)}
            for attributes in (vars(each) for old, each in zip(self.leaves, leaves) if each is not old):
                attributes.update(
                    {name: new[id(value)] for name, value in attributes.items() if id(value) in new}
                )
        return leaves

    def gradient(self, gradients: Sequence[Tensor]) -> Any:
        given = dict(zip(self.active, gradients))
        leaves = [
            as_subclass(given[at], subclass_of(leaf)) if at in given else _zero_gradient(leaf)
            for at, leaf in enumerate(self.leaves)
        ]
        for number in self.layout.tied:
            mark_as_total(leaves[number])
        return rebuild(self.layout, leaves)

    def tangents(self, tangent: object, name: str) -> list[Tensor]:
        values = leaves_like(self.layout, tangent, name, tangent=True)
        paths = self.layout.paths
        return [_dense(values[number], self.leaves[number], name + paths[number]) for number in self.active]


class Result:
    """What a function returned, taken apart inside the transform and put together outside."""

    def __init__(self, obj: object) -> None:
        leaves, self.layout = flatten(obj, "output", ties=False)
        self.subclasses = [subclass_of(leaf) for leaf in leaves]
        self.is_inexact = [is_inexact(leaf) for leaf in leaves]
        self.inexact = [leaf for leaf in leaves if is_inexact(leaf)]
        self.exact = [leaf for leaf in leaves if not is_inexact(leaf)]

    def around(self, inexact: Sequence[Tensor], exact: Sequence[Tensor]) -> Any:
        sources = {True: list(inexact), False: list(exact)}
        leaves = [
            as_subclass(sources[flag].pop(0), cls) for flag, cls in zip(self.is_inexact, self.subclasses)
        ]
        return rebuild(self.layout, leaves)

    def cotangents(self, cotangent: object, outputs: Sequence[Tensor]) -> list[Tensor]:
        places = zip(leaves_like(self.layout, cotangent, "cotangent"), self.layout.paths, self.is_inexact)
        given = [(value, "cotangent" + path) for value, path, flag in places if flag]
        return [_dense(value, output, path) for (value, path), output in zip(given, outputs)]


def _private_copy(leaf: Tensor) -> Tensor:
    return leaf if isinstance(leaf, torch.nn.Parameter) else posing_as(leaf, leaf.clone())


def _zero_gradient(leaf: Tensor) -> Tensor:
    return torch.zeros_like(leaf) if is_inexact(leaf) else leaf


def _dense(value: Tensor | int | None, like: Tensor, path: str) -> Tensor:
    if not isinstance(value, Tensor):
        return torch.zeros_like(like)
    if value.shape != like.shape:
        raise RuleError(
            f"`{path}` should have shape {tuple(like.shape)}, but has shape {tuple(value.shape)}."
        )
    return value


class _UnderWay(threading.local):
    calls: tuple["FlatCall", ...] = ()
    #: Makes a context for each outermost transform.
    surround: Callable[[], contextlib.AbstractContextManager[Any]] | None = None


_under_way = _UnderWay()


def calls_under_way() -> tuple["FlatCall", ...]:
    """The calls that are being transformed on this thread."""
    return _under_way.calls


@contextlib.contextmanager
def around_transforms(
    surround: Callable[[], contextlib.AbstractContextManager[Any]] | None,
) -> Iterator[None]:
    """Have each transform in the block run inside a new context."""
    outer, _under_way.surround = _under_way.surround, surround
    try:
        yield
    finally:
        _under_way.surround = outer


class FlatCall:
    """`f` as a function of lists of tensors, one list an argument."""

    result: Result
    aux: Result
    #: Each argument, with the leaves of the copy that `f` was given, and its parts by their paths.
    _copies: Sequence[tuple[Argument, list[Tensor], dict[str, Any]]] = ()

    def __init__(self, f: Callable[..., Any], arguments: list[Argument], has_aux: bool) -> None:
        self.f = f
        self.arguments = arguments
        self.has_aux = has_aux
        self.avoids_onednn = not (is_dynamo_compiling() or torch.is_grad_enabled()) and any(
            contains(argument.layout.root, torch.nn.LSTM) for argument in arguments
        )

    @contextlib.contextmanager
    def under_way(self) -> Iterator[None]:
        """Surround the transform."""
        calls, surround = _under_way.calls, _under_way.surround
        with surround() if surround else contextlib.nullcontext():
            _under_way.calls, _under_way.surround = (*calls, self), None
            try:
                yield
            finally:
                _under_way.calls, _under_way.surround = calls, surround

    def lent_tensors(self) -> list[Tensor]:
        return [each for _, leaves, _ in self._copies for each in leaves]

    def private_tensors(self) -> list[Tensor]:
        """The copies that `f` was given of the tensors that are not differentiated."""
        return [
            each
            for argument, leaves, _ in self._copies
            for at, each in enumerate(leaves)
            if at not in argument.active and each is not argument.leaves[at]
        ]

    def holds_in_a_structure(self, tensor: Tensor) -> bool:
        structures = (each for each in self.arguments if each.layout.paths != ("",))
        return any(leaf is tensor for each in structures for leaf in each.leaves)

    def copies(self) -> Iterator[tuple[Any, Any]]:
        """Each part of an argument, with what stood for it in `f`."""
        for argument, _, own in self._copies:
            parts = parts_by_path(argument.layout.root, argument.obj)
            yield from (
                (part, own[path]) for path, part in parts.items() if type(own.get(path)) is type(part)
            )

    def superseded(self) -> list[tuple[str, Tensor]]:
        """With their paths, the arguments' tensors that `f` has replaced, popped or appended to in its copies."""
        found = []
        for argument, leaves, parts in self._copies:
            if "" not in parts:
                continue
            now, layout = flatten(parts[""], argument.layout.name)
            holding = dict(zip(layout.paths, now))
            before = set(argument.layout.paths)
            added = [path for path in holding if path not in before]
            grown = {path.rpartition("[")[0] for path in added if path.endswith("]")}
            for path, original, given in zip(argument.layout.paths, argument.held, leaves):
                is_item = path.endswith("]")
                has_grown = is_item and path.rpartition("[")[0] in grown
                if has_grown or holding.get(path, None if is_item else given) is not given:
                    found.append((layout.name + path, original))
        return found

    def _refuse_outdated(self, read: list[Tensor]) -> None:
        """Raise if `f` has written a tensor to its copy, and looked for it in the original."""
        roots = [parts[""] for _, _, parts in self._copies if "" in parts]
        kept = flatten(roots, "arguments")[0]
        for path, old in self.superseded():
            if any(old is each for each in read) and not any(old is each for each in kept):
                raise RuleError(
                    f"The function replaces `{path}` in its copy of that argument, but reads the old tensor from "
                    "the original.\nRead it through the argument, or have the function put its hook on the "
                    "argument. If the old value is meant, use a clone of it."
                )

    def primals(self) -> list[list[Tensor]]:
        return [argument.primals() for argument in self.arguments]

    def run(self, primals: list[list[Tensor]]) -> tuple[list[Tensor], tuple[list[Tensor], ...]]:
        """The outputs to differentiate; then the other outputs, and both kinds of tensor in `aux`."""
        if is_dynamo_compiling():  # Dynamo does not notice that a transform's own variables require grad.
            primals = [[each.view_as(each) for each in group] for group in primals]
        groups = [argument.leaves_around(group) for argument, group in zip(self.arguments, primals)]
        self._copies = [(argument, leaves, {}) for argument, leaves in zip(self.arguments, groups)]
        out = self._call_on_copies() if is_dynamo_compiling() else self._call_with_recorders()
        aux = None
        if self.has_aux:
            if not isinstance(out, tuple) or len(out) != 2:
                raise RuleError("With has_aux=True the function must return a pair, (output, aux).")
            out, aux = out
        self.result, self.aux = Result(out), Result(aux)
        return self.result.inexact, (self.result.exact, self.aux.inexact, self.aux.exact)

    def _call_with_recorders(self) -> Any:
        with contextlib.ExitStack() as stack:
            lent = (
                lending_recorders(each.layout, each.obj, leaves, parts)
                for each, leaves, parts in self._copies
            )
            return self._call(list(map(stack.enter_context, lent)))

    def _call_on_copies(self) -> Any:
        args = [rebuild(argument.layout, leaves, parts) for argument, leaves, parts in self._copies]
        befores = [recorded(argument.layout, parts) for argument, _, parts in self._copies]
        weights = [
            (path, argument.leaves[at], leaves[at])
            for argument, leaves, _ in self._copies
            for at, path in zip(argument.active, argument.paths())
            if isinstance(argument.leaves[at], torch.nn.Parameter)
        ]
        writes = untraced(count_pending_writes) if any(befores) else 0
        out, read = with_reads([each for _, *pair in weights for each in pair], lambda: self._call(args))
        has_written = any(befores) and untraced(count_pending_writes) > writes
        for (_, _, parts), before in zip(self._copies, befores):
            refuse_lost_records(parts, before, has_written)
        for (path, _, _), uses_original, uses_copy in zip(weights, read[::2], read[1::2]):
            if uses_original and not uses_copy:
                raise RuleError(
                    f"Compiled code uses `{path}` itself and never its copy, as a compiled `forward` does, so its "
                    "gradient would be zero.\nCompile only the caller."
                )
        return out

    def _call(self, args: list[Any]) -> Any:
        old = [leaf for argument in self.arguments for leaf in argument.replaceable()]
        behind = [pair for argument in self.arguments for pair in argument.left_behind()]
        out, read = with_reads(
            old + [leaf for _, leaf in behind],
            lambda: self._without_onednn(args) if self.avoids_onednn else self.f(*args),
        )
        for (path, _), is_read in zip(behind, read[len(old) :]):
            if is_read:
                raise RuleError(
                    f"The function uses `{path}` itself in place of its copy, so that part of its gradient would "
                    "be lost. The key of a dict or a built-in method still leads to it.\nKey that dict by name, or "
                    "keep the dict in place of its method."
                )
        if any(read):
            self._refuse_outdated([each for each, is_read in zip(old, read) if is_read])
        return out

    def _without_onednn(self, args: list[Any]) -> Any:
        """Call `f` without oneDNN, whose LSTM saves nothing for backward if grad mode is off outside the transform."""
        flags: Any = torch.backends.mkldnn.flags
        with flags(enabled=False, deterministic=None, allow_tf32=None, fp32_precision=None):
            return self.f(*args)
