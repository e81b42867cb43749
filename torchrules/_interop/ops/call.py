"""One call of an op that is overridden."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling, is_exporting
from torch.overrides import TorchFunctionMode

from torchrules._errors import RuleError
from torchrules._interop.ops import binding
from torchrules._interop.ops.spellings import name_of, spellings_of
from torchrules._interop.ops.views import note_copies
from torchrules._rule.primitives.active_override import standing_in
from torchrules._rule.reading.ops import op_of, tensors_in
from torchrules._rule.reading.reach import Reach
from torchrules._rule.watching.memory import is_same_memory
from torchrules._signatures import signature
from torchrules._structures.appearance import appearance_of, with_appearance
from torchrules._structures.dtypes import is_inexact
from torchrules._torch import eager, functorch, op_schemas
from torchrules._torch.anatomy import named
from torchrules._torch.compiler import real_behind
from torchrules._torch.probes import unbatched, unobserved
from torchrules._torch.reflection import split_function, untraced

#: A loss takes one of these in Python, and its position in torch's registry.
_REDUCTIONS = ("none", "mean", "sum")


class OpCall:
    """One call of an overridden op, in whichever spelling."""

    def __init__(self, op: Any, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.op, self.args, self.kwargs = op, args, kwargs
        keywords = tuple([(name, type(value)) for name, value in kwargs.items()])
        self.form = op, func, tuple([type(arg) for arg in args]), keywords
        self.reflected, self.in_place, self.changes_view, self.gives_view = untraced(_traits, op, func)
        self._recoded, self._meaning_none = untraced(_recoded, self.form), untraced(_meaning_none, self.form)

    def fetch(self, source: binding.Source) -> Any:
        place, key = source
        if place == "rest":
            return tuple(self.args[key:])
        value = self.args[key] if place == "args" else self.kwargs[key] if place == "kwargs" else key
        if source == self._recoded:
            return _REDUCTIONS.index(value) if isinstance(value, str) else _REDUCTIONS[value]
        for where, default in self._meaning_none:
            if source == where and not isinstance(value, Tensor):
                return None if (tuple(value) if type(value) is list else value) == default else value
        return value

    def leaves_a_choice(self) -> bool:
        """Whether a Python wrapper has yet to work out an argument, as `functional.softmax` does for `dim=None`."""
        return any(self.fetch(source) is None for source in untraced(_never_none, self.form))

    def passes(self, when: Callable[..., Any]) -> bool:
        """Whether `when` accepts the call. It gets the arguments in the op's order, and as written if they fit."""
        args = self.args[::-1] if self.reflected else self.args
        kwargs = {name: value for name, value in self.kwargs.items() if name not in binding.PLUMBING}
        # A closure made in compiled code has no signature to read, but its template has.
        template, parts = split_function(when) if inspect.isfunction(when) else (None, {})
        readable, defaults = (when, 0) if template is None else (template, len(named(parts, "default")))
        fits, count = untraced(_fits, readable, defaults, len(args), tuple(kwargs))
        parameters = None if fits and untraced(_is_in_order, self.form) else untraced(_read_call, self.form)
        if parameters is not None:
            args, kwargs = [self.fetch(source) for _, source, _, _ in parameters[:count]], {}
        wrappers: dict[int, Tensor] = {}
        if not is_dynamo_compiling() and functorch.depth():
            args = [_unmasked(arg, wrappers) for arg in args]
        if not is_dynamo_compiling() and any(isinstance(arg, torch.nn.Parameter) for arg in args):
            args = _as_known_to(when, args)
        if is_dynamo_compiling() or not (functorch.depth() or eager.in_dual_level() or is_exporting()):
            return bool(when(*args, **kwargs))
        with _AnyDifferentiation(wrappers):
            return bool(when(*args, **kwargs))

    def turns_with_a_graph(self, when: Callable[..., Any], first: bool) -> bool:
        """Whether `when` gives its `first` answer only if the code around the call runs under `no_grad`."""
        if first in (self.passes(when), self.passes(when)):  # Twice, since it may be counting.
            return False

        def bare(value: Any) -> Any:
            return value.detach() if isinstance(value, Tensor) and not value.is_leaf else value

        with torch.no_grad():
            kwargs = {name: bare(value) for name, value in self.kwargs.items()}
            return OpCall(*self.form[:2], list(map(bare, self.args)), kwargs).passes(when) is first

    def run(self, rule: Any) -> Any:
        if untraced(_read_call, self.form) is None:
            given = ", ".join([f"{len(self.args)} positional", *[f"`{key}`" for key in self.kwargs]])
            raise self.error(
                rule,
                f"cannot take the arguments of this call ({given})",
                "Assign the result instead of passing out=, or leave the call out with when=.",
            )
        sources, named_sources, left = untraced(_plan_call, rule, self.form)
        for parameter, source, default in left:
            value = self.fetch(source)
            is_idle = (
                parameter == "dtype" and bool(self.args) and value == getattr(self.args[0], "dtype", None)
            )
            is_idle = is_idle or (source == self._recoded and value in ("mean", 1))
            if isinstance(value, Tensor) or ((value,) != default and not is_idle):
                raise self.error(
                    rule,
                    f"does not take its argument `{parameter}`",
                    f"Make `{parameter}` keyword-only in the rule's forward, or leave such calls out with when=.",
                )
        inputs = [self.fetch(source) for source in sources]
        options = {option: self.fetch(source) for option, source in named_sources}
        if self.in_place or self.kwargs.get("inplace"):
            return self._run_in_place(rule, inputs, options)
        if not self.gives_view:
            return self._with_fields(rule.apply(*inputs, **options))
        return self._run_as_view(rule, inputs, options)

    def _run_as_view(self, rule: Any, inputs: list[Any], options: dict[str, Any]) -> Any:
        func = self.form[1]
        if is_dynamo_compiling():
            out, own = rule.apply(*inputs, **options), func(*self.args, **self.kwargs)
        else:
            outer, standing_in.for_a_view = standing_in.for_a_view, rule
            try:
                out = rule.apply(*inputs, **options)
            finally:
                standing_in.for_a_view = outer
            with unobserved(), torch.no_grad():
                own = func(*self.args, **self.kwargs)
        for base in tensors_in([*self.args, *self.kwargs.values()])[:1]:
            untraced(
                note_copies,
                self._who(rule),
                base,
                tensors_in([own]),
                tensors_in([out]),
                is_dynamo_compiling(),
            )
        return out

    def _with_fields(self, out: Any) -> Any:
        """A plain tuple as the op would name its items, such as `values` and `indices`."""
        name = untraced(_result_type, self.op, len(out)) if type(out) is tuple else None
        return out if name is None else getattr(torch.return_types, name)(out)

    def _run_in_place(self, rule: Any, inputs: list[Any], options: dict[str, Any]) -> Any:
        target = self.args[0] if self.args else self.kwargs["input"]
        before = target.clone()  # The derivative may need the value that is about to be overwritten.
        out = rule.apply(*[before if value is target else value for value in inputs], **options)
        if self.changes_view or out.shape != target.shape or not untraced(_can_cast, out.dtype, target.dtype):
            raise self.error(
                rule, "its result cannot be written in place", "Call the op without the underscore."
            )
        return target.copy_(out)

    def error(self, rule: type, problem: str, fix: str) -> RuleError:
        return RuleError(f"{self._who(rule)}, but {problem}.\n{fix}")

    def _who(self, rule: type) -> str:
        return f"{rule.__name__} overrides `{untraced(name_of, self.op)}`"


def _unmasked(value: Any, wrappers: dict[int, Tensor]) -> Any:
    """The value, with the class and attributes that a transform's wrapper hides. `wrappers` leads back to that."""
    look = appearance_of(value) if type(value) is Tensor else None
    if look is None or (look[0] is Tensor and look[1] is vars(value)):
        return value
    with unobserved():
        alias = with_appearance(torch.ops.aten.alias.default(value), look)
    wrappers[id(alias)] = value
    return alias


def _as_known_to(when: Callable[..., Any], args: Sequence[Any]) -> list[Any]:
    """The arguments, with each parameter that `when` knows in place of its stand-in, as in an export or a transform."""
    reach = Reach([when], frozenset())
    known = reach.identities.union(map(id, reach.tensors))

    def as_known(value: Any) -> Any:
        if not isinstance(value, torch.nn.Parameter) or id(value) in known:
            return value
        real = real_behind(bare := functorch.raw(value))
        real = next((each for each in reach.tensors if is_same_memory(functorch.raw(each), real)), real)
        if id(real) in known:
            return real
        return value if real is bare else with_appearance(value, appearance_of(real))

    return list(map(as_known, args))


class _AnyDifferentiation(TorchFunctionMode):
    """Has a tensor tell its history as it would to plain autograd, under a transform and in an export."""

    def __init__(self, wrappers: dict[int, Tensor]) -> None:
        self._wrappers = wrappers

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = op_of(func).name
        if name not in ("requires_grad", "is_leaf", "grad_fn"):
            return func(*args, **(kwargs or {}))
        tensor = unbatched(self._wrappers.get(id(args[0]), args[0]))
        is_followed = eager.is_tracked(args[0]) or (is_exporting() and is_inexact(tensor))
        if name == "requires_grad":
            return is_followed
        if is_followed and not (tensor.requires_grad or isinstance(tensor, torch.nn.Parameter)):
            raise RuleError(
                f"An override's when= reads `{name}`, which does not tell a weight from a computed tensor in this "
                "mode.\nTest `isinstance(x, torch.nn.Parameter)`, or put the block around those calls alone."
            )
        return func(tensor)


# `untraced` takes plain functions, and returns literals.


def _traits(op: Any, func: Any) -> tuple[bool, bool, bool, bool]:
    spelling = spellings_of(op)[func]
    packet = spelling.operator and op_schemas.packet_of(spelling.operator)
    changes_view = bool(packet) and spelling.in_place and op_schemas.changes_view_in_place(packet)
    return (
        spelling.reflected,
        spelling.in_place,
        changes_view,
        op_schemas.may_return_view(packet) if packet else name_of(op) == "__getitem__",
    )


def _fits(when: Any, defaults: int, count: int, keywords: tuple[str, ...]) -> tuple[bool, int | None]:
    """Whether `when` takes such a call; and how many positional arguments it takes."""
    try:
        taken = list(signature(when).parameters.values())
    except ValueError:
        return True, None
    names = [p.name for p in taken if p.kind < p.VAR_POSITIONAL]
    required = [p.name for p in taken[: len(names) - defaults] if p.default is p.empty]
    kinds = {p.kind for p in taken}
    takes_any = inspect.Parameter.VAR_POSITIONAL in kinds
    by_name = [p.name for p in taken if p.name not in names[:count]]
    fits = (
        (takes_any or count <= len(names))
        and (inspect.Parameter.VAR_KEYWORD in kinds or set(keywords) <= set(by_name))
        and set(required[count:]) <= set(keywords)
    )
    return fits, None if takes_any else len(names)


def _result_type(op: Any, count: int) -> str | None:
    cls = getattr(torch.return_types, name_of(op), None)
    return name_of(op) if getattr(cls, "n_fields", None) == count else None


def _never_none(form: tuple[Any, ...]) -> Any:
    return binding.never_none(*form)


def _recoded(form: tuple[Any, ...]) -> Any:
    return binding.recoded(*form)


def _is_in_order(form: tuple[Any, ...]) -> bool:
    """Whether the call's positional arguments, turned round if it is reflected, are the op's first ones."""
    sources = [source for _, source, _, _ in binding.read_call(*form) or ()]
    is_reflected = spellings_of(form[0])[form[1]].reflected
    return is_reflected or all(key == at for at, (place, key) in enumerate(sources) if place == "args")


def _meaning_none(form: tuple[Any, ...]) -> Any:
    return binding.meaning_none(*form)


def _read_call(form: tuple[Any, ...]) -> Any:
    return binding.read_call(*form)


def _plan_call(rule: type, form: tuple[Any, ...]) -> Any:
    return binding.plan_call(rule, *form)


def _can_cast(source: torch.dtype, target: torch.dtype) -> bool:
    return torch.can_cast(source, target)


def may_give_view(op: Any) -> bool:
    return _has_view_spelling(op)


@functools.cache
def _has_view_spelling(op: Any) -> bool:
    return any(_traits(op, func)[3] for func in spellings_of(op))
