"""Use a rule in place of one of torch's ops."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from torchrules._errors import RuleError
from torchrules._interop import binding
from torchrules._interop.from_function import as_rule
from torchrules._interop.spellings import TRANSPARENT, name_of, spellings_of
from torchrules._rule.definition import METHODS
from torchrules._torch import op_schemas, replays
from torchrules._torch.compiler import recompile_unless
from torchrules._torch.reflection import evaluate, traced_whole_or_not_at_all

F = TypeVar("F", bound=Callable[..., Any])


class override:
    """Within the block, or the decorated function, `rule` runs wherever this thread calls `op`.

    That covers all of the op's spellings. Its arguments are bound to the rule's inputs in order, and
    then to the rule's options by name. `when`, called with the op's arguments, limits it to the calls
    for which it is true. Inside the rule, the op is the built-in one.
    """

    def __init__(self, op: Callable[..., Any], rule: type, *, when: Callable[..., Any] | None = None) -> None:
        if not evaluate(_is_op, op):
            raise RuleError(
                f"torchrules.override cannot replace {op!r}, which is not one of torch's ops.\n"
                "Pass a function such as torch.round or torch.nn.functional.relu."
            )
        if when is not None and not callable(when):
            raise RuleError(f"when={when!r} must be a function of the op's arguments.")
        self._op, self._rule, self._when = op, as_rule(rule, "torchrules.override"), when

    @traced_whole_or_not_at_all
    def __enter__(self) -> None:
        enclosing = _innermost_mode()
        entries = enclosing.entries if enclosing is not None and enclosing.is_live() else ()
        sites = () if is_dynamo_compiling() else tuple(replays.open_sites())
        _Overriding((_Entry(self._op, self._rule, self._when, sites), *entries)).__enter__()

    @traced_whole_or_not_at_all
    def __exit__(self, *error: Any) -> None:
        # Kept on the thread's own stack, so that one object serves recursion and threads.
        mode = _innermost_mode()
        if mode is not None:
            mode.__exit__(None, None, None)

    def __call__(self, function: F) -> F:
        lazy = inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction
        if inspect.isclass(function) or any(test(function) for test in lazy):
            raise RuleError(
                f"torchrules.override cannot decorate {function!r}, whose code runs after the call returns.\n"
                "Use `with torchrules.override(...)` around that code."
            )

        @functools.wraps(function, updated=())
        def overridden(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        return overridden  # type: ignore[return-value]


class _Entry(NamedTuple):
    op: Any
    rule: Any
    when: Any
    #: The checkpoints that the block is inside. Their recomputation enters it again by itself.
    within: tuple[Any, ...]


class _Overriding(TorchFunctionMode):
    """Only the innermost of these acts, for all the blocks, so that a rule runs free of every one."""

    def __init__(self, entries: tuple[_Entry, ...]) -> None:
        self.entries = entries
        self.shadowed = False
        self.enclosing = _innermost_mode()
        self.enclosing_was_shadowed = self.enclosing is not None and self.enclosing.shadowed
        self.backward_pass = None if is_dynamo_compiling() else replays.backward_pass()

    def __enter__(self) -> "_Overriding":
        # A mode from another backward pass is idle already, and may belong to another thread.
        if self.enclosing is not None and self.enclosing.is_live():
            self.enclosing.shadowed = True
        super().__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        if self.enclosing is not None:
            self.enclosing.shadowed = self.enclosing_was_shadowed

    def is_live(self) -> bool:
        """The engine carries modes into a backward pass, which may recompute code from outside the block."""
        return not self.shadowed and (is_dynamo_compiling() or self.backward_pass == replays.backward_pass())

    @traced_whole_or_not_at_all
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self.is_live():
            return func(*args, **kwargs)
        entries = [entry for entry in self.entries if evaluate(_spells, entry.op, func)]
        if not entries:
            if evaluate(_is_transparent, func, tuple(types)):
                with _Overriding(self.entries):
                    return TRANSPARENT[func](*args, **kwargs)
            return func(*args, **kwargs)
        if not is_dynamo_compiling() and _inside_any([entry.rule for entry in entries]):
            return func(*args, **kwargs)
        call = _Call(func, args, kwargs)
        for entry in entries:
            if entry.when is None or call.passes(entry):
                if is_dynamo_compiling():
                    evaluate(_carry_at_each_compiled_call)
                else:
                    self.carry_into_replays()
                return call.run(entry)
        return func(*args, **kwargs)

    def carry_into_replays(self) -> None:
        """A checkpoint will run this code again in backward, after the block has ended."""
        for site in replays.open_sites():
            outside = [entry for entry in self.entries if not any(site is other for other in entry.within)]
            if outside:
                entries = tuple(entry._replace(within=()) for entry in outside)
                replays.replay_under(site, functools.partial(_replaying, entries))


def _replaying(entries: tuple[_Entry, ...]) -> _Overriding:
    sites = tuple(replays.open_sites())
    return _Overriding(tuple(entry._replace(within=sites) for entry in entries))


def _innermost_mode() -> _Overriding | None:
    modes = [mode for mode in replays.active_modes() if isinstance(mode, _Overriding)]
    return modes[-1] if modes else None


def _carry_at_each_compiled_call() -> None:
    """Compiled code under an uncompiled checkpoint runs no Python of ours but its guards."""

    def carry() -> bool:
        mode = _innermost_mode()
        if mode is not None and mode.is_live():
            mode.carry_into_replays()
        return True

    recompile_unless(lambda: carry, "torchrules.override")


def _is_op(op: Any) -> bool:
    return callable(op) and not inspect.isclass(op) and bool(spellings_of(op))


def _spells(op: Any, func: Any) -> bool:
    return func in spellings_of(op)


def _is_transparent(func: Any, types: tuple[type, ...]) -> bool:
    # A tensor subclass must still be offered the composite as a whole.
    return func in TRANSPARENT and all(cls is Tensor for cls in types)


def _inside_any(rules: list[Any]) -> bool:
    """Whether one of these rules, which the user applied by name, is what calls the op."""
    codes = set()
    for rule in rules:
        written = getattr(rule, "original", rule)
        methods = [getattr(written, name, None) for name in METHODS]
        codes |= {id(getattr(inspect.unwrap(method), "__code__", None)) for method in methods if method}
    return any(id(frame.f_code) in codes for frame in replays.frames())


class _Call:
    """One call of an op that is overridden."""

    def __init__(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.func, self.args, self.kwargs = func, args, kwargs
        keywords = tuple([(name, type(value)) for name, value in kwargs.items()])
        self.shape = func, tuple([type(arg) for arg in args]), keywords

    def passes(self, entry: _Entry) -> bool:
        """`when` gets the arguments as they were written, or else as many as it takes, in order."""
        taken = list(inspect.signature(entry.when).parameters.values())
        kinds, names = [p.kind for p in taken], [p.name for p in taken]
        required = [p.name for p in taken if p.kind < p.VAR_POSITIONAL and p.default is p.empty]
        kwargs = {name: value for name, value in self.kwargs.items() if name not in binding.PLUMBING}
        args = self.args[::-1] if evaluate(_traits, entry.op, self.func)[0] else self.args
        fits = (
            (inspect.Parameter.VAR_POSITIONAL in kinds or len(args) <= len(names))
            and (inspect.Parameter.VAR_KEYWORD in kinds or all(name in names[len(args) :] for name in kwargs))
            and all(name in kwargs for name in required[len(args) :])
        )
        parameters = None if fits else evaluate(_read_call, entry.op, *self.shape)
        if parameters is None:
            return bool(entry.when(*args, **kwargs))
        values = [binding.fetch(parameter[1], self.args, self.kwargs) for parameter in parameters]
        return bool(
            entry.when(*(values if inspect.Parameter.VAR_POSITIONAL in kinds else values[: len(names)]))
        )

    def run(self, entry: _Entry) -> Any:
        rule, name = entry.rule, evaluate(name_of, entry.op)
        if evaluate(_read_call, entry.op, *self.shape) is None:
            given = ", ".join([f"{len(self.args)} positional", *[f"`{key}`" for key in self.kwargs]])
            raise RuleError(
                f"{rule.__name__} overrides `{name}`, but cannot take the arguments of this call ({given}).\n"
                "Assign the result instead of passing out=, or leave the call out with when=."
            )
        sources, named, left = evaluate(_plan_call, rule, entry.op, *self.shape)
        for parameter, source, default in left:
            value = binding.fetch(source, self.args, self.kwargs)
            if isinstance(value, Tensor) or (value,) != default:
                raise RuleError(
                    f"{rule.__name__} overrides `{name}`, but does not take its argument `{parameter}`.\n"
                    f"Add `{parameter}` to {rule.__name__}.forward, or leave such calls out with when=."
                )
        inputs = [binding.fetch(source, self.args, self.kwargs) for source in sources]
        options = {option: binding.fetch(source, self.args, self.kwargs) for option, source in named}
        _, in_place, changes_view = evaluate(_traits, entry.op, self.func)
        if not (in_place or self.kwargs.get("inplace")):
            return rule.apply(*inputs, **options)

        target = self.args[0] if self.args else self.kwargs["input"]
        before = target.clone()  # The derivative may need the value that is about to be overwritten.
        out = rule.apply(*[before if value is target else value for value in inputs], **options)
        if changes_view or out.shape != target.shape or not evaluate(_can_cast, out.dtype, target.dtype):
            raise RuleError(
                f"{rule.__name__} overrides `{name}`, but its result cannot be written into the tensor in "
                f"place.\nCall `{name}` without the underscore."
            )
        return target.copy_(out)


def _traits(op: Any, func: Any) -> tuple[bool, bool, bool]:
    spelling = spellings_of(op)[func]
    packet = spelling.in_place and spelling.operator and op_schemas.packet_of(spelling.operator)
    return spelling.reflected, spelling.in_place, bool(packet) and op_schemas.changes_view_in_place(packet)


def _read_call(*args: Any) -> Any:
    return binding.read_call(*args)


def _plan_call(*args: Any) -> Any:
    return binding.plan_call(*args)


def _can_cast(source: torch.dtype, target: torch.dtype) -> bool:
    return torch.can_cast(source, target)
