"""Use a rule in place of one of torch's ops."""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable
from types import FrameType, MethodType
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from torchrules._errors import RuleError
from torchrules._interop.from_function import as_rule, as_written
from torchrules._interop.ops.call import OpCall, may_give_view
from torchrules._interop.ops.composites import TRANSPARENT, expand, is_composite
from torchrules._interop.ops.spellings import name_of, show_to_dynamo, spellings_of
from torchrules._interop.ops.views import refuse_parted
from torchrules._rule.call import Call
from torchrules._rule.primitives.active_override import ActiveOverride
from torchrules._rule.reading.definition import METHODS
from torchrules._rule.reading.ops import OpKind, op_of, tensors_in
from torchrules._rule.reading.reach import Reach
from torchrules._rule.reading.slots import Slot, take
from torchrules._torch import eager, op_schemas, replays
from torchrules._torch.compiler import outlived_its_trace, tracing
from torchrules._torch.dispatcher import Dispatched
from torchrules._torch.dynamo import keep_out_of_disk_cache, note_subclass_inlined, recompile_unless
from torchrules._torch.frames import traced_whole_or_not_at_all
from torchrules._torch.reflection import untraced
from torchrules._torch.whole_functions import run_whole_functions_by, trace_cross_entropy_loss

F = TypeVar("F", bound=Callable[..., Any])

_CARRIED = "_torchrules_overridden"
_BODIES = (torch.nn.Module, functools.partial, MethodType)


class override:
    """Within the block, or the decorated function, `rule` runs wherever this thread calls `op`.

    That covers all of the op's spellings. Its arguments are bound to the rule's inputs in order, and
    then to the rule's options by name. `when`, called with the op's arguments, limits it to the calls
    for which it is true. Inside the rule, the op is the built-in one.
    """

    def __init__(self, op: Callable[..., Any], rule: type, *, when: Callable[..., Any] | None = None) -> None:
        if not untraced(_is_op, op):
            raise RuleError(
                f"torchrules.override cannot replace {op!r}, which is not one of torch's ops.\n"
                "Pass a function such as torch.round or torch.nn.functional.relu."
            )
        if when is not None and not callable(when):
            raise RuleError(f"when={when!r} must be a function of the op's arguments.")
        untraced(_prepare_dynamo, op)
        self._op, self._rule, self._when = op, as_rule(rule, "torchrules.override"), when
        if changed := untraced(_changed_input, self._rule):
            raise RuleError(
                f"{rule.__name__} changes its input `{changed}` in place, which the op's callers do not expect.\n"
                "Override with a rule that returns a new tensor. It serves the op's in-place spellings too."
            )

    @traced_whole_or_not_at_all
    def __enter__(self) -> None:
        if not is_dynamo_compiling() and _is_traced_symbolically():
            raise RuleError(
                "torch.fx.symbolic_trace records methods and torch's modules whole, so its graph would lose the "
                f"override by {self._rule.__name__}.\nPut the block around the call of the traced module, or use "
                f"{self._rule.__name__}.apply."
            )
        enclosing = _innermost_mode()
        entries = enclosing.entries if enclosing is not None and enclosing.is_live() else ()
        sites = () if is_dynamo_compiling() else tuple(_open_sites())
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
            self.__enter__()  # Dynamo cannot use `with` on an object from outside the compiled code.
            try:
                return function(*args, **kwargs)
            finally:
                self.__exit__()

        return overridden  # type: ignore[return-value]


#: By the id of a `when` and the form of a call, each answer that it gave and whether grad mode was on then.
Answers = dict[Any, list[tuple[bool, bool]]]


class _Entry(NamedTuple):
    op: Any
    rule: Any
    when: Any
    #: The checkpoints that the block is inside. Their recomputation enters it again by itself.
    within: tuple[Any, ...]


class _Overriding(ActiveOverride):
    """The mode that replaces ops. Only the innermost acts, for all the blocks, so a rule runs free of every one."""

    def __init__(self, entries: tuple[_Entry, ...], out_of_reach: str | None = None) -> None:
        untraced(replays.note_new_nodes)
        self.entries = entries
        #: The opaque method that compiled code is running, in which no op can be replaced.
        self.out_of_reach = out_of_reach
        self.shadowed = False
        self.replaces_views = any(untraced(may_give_view, entry.op) for entry in entries)
        self.enclosing = _innermost_mode()
        #: In a recomputation, what each `when` answered in the first run to the calls that are still to come.
        self.answers: Answers = self.enclosing.answers if self.enclosing is not None else {}
        self.enclosing_was_shadowed = self.enclosing is not None and self.enclosing.shadowed
        self.backward_pass = None if is_dynamo_compiling() else replays.backward_pass()
        self.outer_frames = set() if is_dynamo_compiling() else _callers()

    def __enter__(self) -> "_Overriding":
        # A mode from another backward pass is idle already, and may belong to another thread.
        if self.enclosing is not None and self.enclosing.is_live():
            self.enclosing.shadowed = True
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)  # type: ignore[no-untyped-call]
        if self.enclosing is not None:
            self.enclosing.shadowed = self.enclosing_was_shadowed

    def is_live(self) -> bool:
        """Whether this mode should act. It does not in a backward pass that recomputes code from outside its block."""
        return not self.shadowed and (is_dynamo_compiling() or self.backward_pass == replays.backward_pass())

    def maker(self) -> Callable[..., TorchFunctionMode] | None:
        if not self.is_live():
            return None
        if is_dynamo_compiling():
            untraced(_carry_at_each_compiled_call)
        return functools.partial(_replaying, tuple([(e.op, e.rule, e.when) for e in self.entries]))

    def may_replace(self, func: object) -> bool:
        return self.is_live() and any(_spells(entry.op, func) for entry in self.entries)

    @traced_whole_or_not_at_all
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self.is_live():
            return func(*args, **kwargs)
        result = self.run_op(func, types if eager.subclasses_dispatch() else (), args, kwargs)
        if self.replaces_views and not untraced(_reads_metadata, func):
            refuse_parted(tensors_in([*args, *kwargs.values()]))
        return result

    def run_op(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not is_dynamo_compiling():
            # With a graph, a reentrant checkpoint's code may meet an op that its first run does not.
            self.carry_into(replays.open_reentrant_nodes())
        entries = [entry for entry in self.entries if untraced(_spells, entry.op, func)]
        if not entries or (
            untraced(_is_transparent, func, ())
            and OpCall(entries[0].op, func, args, kwargs).leaves_a_choice()
        ):
            return self.run_other_op(func, types, args, kwargs)
        if not self.is_exempt([entry.rule for entry in entries]):
            for entry in entries:
                call = OpCall(entry.op, func, args, kwargs)
                if entry.when is None or self.accepts(entry, call):
                    return self.run_rule(entry.rule, call)
        return func(*args, **kwargs)

    def accepts(self, entry: _Entry, call: OpCall) -> bool:
        """Whether `when` lets the rule take this call. A recomputation gets the answer of its first run."""
        if is_dynamo_compiling():
            return call.passes(entry.when)
        key = id(entry.when), *call.form
        if self.answers.get(key):
            answer, had_graph = self.answers[key].pop(0)
            # A reentrant checkpoint first runs without a graph, where what it computes is a leaf with no gradient.
            if not had_graph and call.turns_with_a_graph(entry.when, answer):
                answer = not answer
        else:
            answer = call.passes(entry.when)
        for answers in self.carry_into(_open_sites()):
            answers.setdefault(key, []).append((answer, torch.is_grad_enabled()))
        return answer

    def run_other_op(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run an op that is not overridden, looking inside it for one that is."""
        # Torch would offer it to a subclass with this mode set aside.
        for cls in [cls for cls in types if untraced(_has_own_handler, cls, func)]:
            result = replays.call_under(self, cls.__torch_function__, func, types, args, kwargs)
            if result is not NotImplemented:
                if is_dynamo_compiling():
                    untraced(note_subclass_inlined)
                return result
        is_transparent = untraced(_is_transparent, func, tuple(types))
        is_composite = not is_transparent and untraced(_is_composite, func, tuple(types))
        if is_dynamo_compiling() and (is_composite or (is_transparent and untraced(_is_out_of_sight, func))):
            tensors: list[Tensor] = []
            call = take((self.maker(), args, kwargs), "override", tensors)
            number = untraced(
                _plan_composite, tuple([entry.op for entry in self.entries]), func, call, tensors
            )
            if number is not None:
                return _run_composite(number, tensors)
        elif is_composite:
            return self.run_composite(func, args, kwargs)
        if is_transparent:
            return replays.call_under(self, TRANSPARENT[func], *args, **kwargs)
        if isinstance(func, replays.HigherOrderOperator):  # A compiled checkpoint, or torch.cond.
            if not is_dynamo_compiling() and replays.applies_function(func):
                return replays.call_under(self, replays.dispatch, func, args, kwargs)
            if is_dynamo_compiling() and untraced(replays.is_compile_region, func):
                # Its one trace would serve other blocks too.
                return replays.call_under(self, *args, **kwargs)
            args = [
                self.around(arg) if inspect.isfunction(arg) or isinstance(arg, _BODIES) else arg
                for arg in args
            ]
        return func(*args, **kwargs)

    def run_composite(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run an op that C++ composes of others, opening it if one of those is overridden."""
        try:
            expansion = expand(tuple(entry.op for entry in self.entries), func, args, kwargs)
        except NotImplementedError:
            with Dispatched(functools.partial(self.refuse_inside, func)):
                return func(*args, **kwargs)
        if expansion is None or self.is_exempt([entry.rule for entry in self.entries]):
            return func(*args, **kwargs)
        return replays.call_under(self, expansion.run, *args, **kwargs)

    def refuse_inside(self, composite: Any, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        for entry in self.entries:
            if entry.when is None and op in spellings_of(entry.op) and not self.is_exempt([entry.rule]):
                raise RuleError(
                    f"{entry.rule.__name__} overrides `{name_of(entry.op)}`, but cannot reach it inside "
                    f"`{name_of(composite)}`, whose steps depend on values.\nCall that outside the block."
                )
        return op(*args, **kwargs)

    def run_rule(self, rule: Any, call: OpCall) -> Any:
        if self.out_of_reach:
            raise call.error(
                rule,
                f"compiled code cannot follow it into the opaque {self.out_of_reach}",
                f"Apply {rule.__name__} there by name, or leave that rule out of the block.",
            )
        if is_dynamo_compiling():
            untraced(_carry_at_each_compiled_call)
        else:
            self.carry_into(_open_sites())
        return call.run(rule)

    def is_exempt(self, rules: list[Any]) -> bool:
        """Whether the op is called by one of these rules, applied by name, or by a compiled graph."""
        if is_dynamo_compiling():
            return any(untraced(_is_inlining, rule) for rule in rules)
        codes = set().union(*map(_own_code, rules))
        inner = itertools.takewhile(lambda frame: frame not in self.outer_frames, replays.frames())
        return any(id(frame.f_code) in codes or replays.runs_compiled_graph(frame) for frame in inner)

    def around(self, body: Callable[..., Any]) -> Callable[..., Any]:
        """The body of a higher-order op, made to run under this mode, which torch has set aside."""
        if isinstance(body, functools.partial):  # `scan` looks into its own.
            return functools.partial(self.around(body.func), *body.args, **body.keywords)

        def overridden(*args: Any, **kwargs: Any) -> Any:
            return replays.call_under(self, body, *args, **kwargs)

        return overridden

    def carry_into(self, sites: list[Any]) -> list[Answers]:
        """Arrange for each site to recompute under these overrides. Returns the answers that each holds."""
        for site in sites:
            outside = [entry for entry in self.entries if not any(site is other for other in entry.within)]
            if outside and not hasattr(site, _CARRIED):
                setattr(site, _CARRIED, {})
                entries = tuple((entry.op, entry.rule, entry.when) for entry in outside)
                make_mode = functools.partial(_recomputing, entries, getattr(site, _CARRIED))
                if isinstance(site, Call):
                    site.surround = make_mode
                else:
                    replays.replay_under(site, make_mode)
        return [getattr(site, _CARRIED) for site in sites if hasattr(site, _CARRIED)]


def _changed_input(rule: Any) -> str | None:
    definition = getattr(vars(rule).get("_runner"), "definition", None)
    if definition is None:
        return None
    varied = set(definition.inputs).difference(definition.nondifferentiable)
    return min(varied.intersection(definition.mutates), default=None)


def _callers() -> set[FrameType]:
    """The frames that are running, apart from this module's, which would make a cycle with the new mode."""
    return {frame for frame in replays.frames() if frame.f_globals is not globals()}


def _is_traced_symbolically() -> bool:
    trace = inspect.unwrap(torch.fx.Tracer.trace).__code__
    return not tracing() and any(frame.f_code is trace for frame in replays.frames())


def _open_sites() -> list[Any]:
    """The checkpoints, Functions and rules that this thread is inside. Any may run the same code again."""
    forward = Call.forward.__code__
    return replays.open_sites() + [
        frame.f_locals["self"] for frame in replays.frames() if frame.f_code is forward
    ]


def _replaying(entries: tuple[tuple[Any, Any, Any], ...], out_of_reach: str | None = None) -> _Overriding:
    """A new mode for these entries. Exported programs hold this function with its defaults, so neither can change."""
    sites = tuple(_open_sites())
    replayed = (_Entry(op, rule, when and _unless_outdated(rule, when), sites) for op, rule, when in entries)
    return _Overriding(tuple(replayed), out_of_reach)


def _unless_outdated(rule: Any, when: Callable[..., Any]) -> Callable[..., Any]:
    """`when`; or a refusal if it holds a tensor of the compiler's, as it does in a rule that a graph runs as Python."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise RuleError(
            f"The when= of the override by {rule.__name__} holds a tensor, which compiled code cannot carry into "
            "another rule.\nLeave that rule uncompiled, or test a shape or an attribute of the argument."
        )

    return refuse if any(map(outlived_its_trace, Reach([when], frozenset()).tensors)) else when


def _recomputing(entries: tuple[tuple[Any, Any, Any], ...], answers: Answers) -> _Overriding:
    mode = _replaying(entries)
    mode.answers = {key: list(each) for key, each in answers.items()}
    return mode


def _innermost_mode() -> _Overriding | None:
    modes = [mode for mode in replays.active_modes() if isinstance(mode, _Overriding)]
    return modes[-1] if modes else None


def _carry_at_each_compiled_call() -> None:
    """Add a guard that carries the overrides into checkpoints, since compiled code runs no other Python of ours."""

    def carry() -> bool:
        mode = _innermost_mode()
        if mode is not None and mode.is_live():
            mode.carry_into(_open_sites())
        return True

    recompile_unless(carry, "torchrules.override")


def _is_op(op: Any) -> bool:
    return callable(op) and not inspect.isclass(op) and bool(spellings_of(op))


def _spells(op: Any, func: Any) -> bool:
    return func in spellings_of(op)


def _reads_metadata(func: Any) -> bool:
    return op_of(func).kind is OpKind.METADATA


def _has_own_handler(cls: Any, func: Any) -> bool:
    is_subclass = cls is not Tensor and issubclass(cls, Tensor)
    return is_subclass and inspect.ismethod(cls.__torch_function__) and not _reads_metadata(func)


def _is_transparent(func: Any, types: tuple[type, ...]) -> bool:
    # A tensor subclass must still be offered the composite as a whole.
    return func in TRANSPARENT and all(cls is Tensor for cls in types)


def _is_composite(func: Any, types: tuple[type, ...]) -> bool:
    return is_composite(func) and all(cls is Tensor for cls in types)


def _is_out_of_sight(func: Any) -> bool:
    return _is_skipped(func) or _hides_composite(func)


def _is_skipped(func: Any) -> bool:
    """Whether it is a Python composite that Dynamo refuses to trace, as all outside `torch.nn` are."""
    return func in TRANSPARENT and not func.__module__.startswith("torch.nn")


def _hides_composite(func: Any) -> bool:
    """Whether a Python composite calls one in C++ by a private binding, which Dynamo offers to no mode."""
    packets = [op_schemas.aten_packet(name) for name in func.__code__.co_names if not hasattr(torch, name)]
    return any(is_composite(packet) for packet in packets if packet is not None)


#: The calls of composites in compiled graphs. Dynamo sees each as one call, which the backend then traces through.
_composites: list[tuple[Any, Slot]] = []


def _plan_composite(ops: tuple[Any, ...], func: Any, call: Slot, tensors: list[Tensor]) -> int | None:
    with contextlib.suppress(NotImplementedError):
        if _is_skipped(func) or expand(ops, func, *call.build(tensors)[1:]) is not None:
            return _note_composite(func, call)
    return None


def _plan_whole_function(func: Any) -> tuple[Any, ...]:
    """The first arguments of `_run_composite`, for a function that Dynamo puts in its graph without tracing it."""
    mode = _innermost_mode()
    if mode is None or not mode.is_live() or mode.is_exempt([entry.rule for entry in mode.entries]):
        return ()
    tensors: list[Tensor] = []
    call = take((mode.maker(), (), {}), "override", tensors)
    return untraced(_note_composite, func, call), tensors


def _note_composite(func: Any, call: Slot) -> int:
    keep_out_of_disk_cache()
    _composites.append((func, call))
    return len(_composites) - 1


def _run_composite(number: int, tensors: list[Tensor], /, *more: Any, **more_named: Any) -> Any:
    func, call = _composites[number]
    make_mode, args, kwargs = call.build(tensors)
    with make_mode():
        return func(*args, *more, **kwargs, **more_named)


def _prepare_dynamo(op: Any) -> None:
    show_to_dynamo(op)
    trace_cross_entropy_loss()
    torch.compiler.allow_in_graph(_run_composite)
    run_whole_functions_by(_run_composite, _plan_whole_function, _Overriding)


def _own_code(rule: Any) -> set[int]:
    """The ids of its methods' code, since two functions written alike have equal code."""
    methods = filter(None, (getattr(as_written(rule), name, None) for name in METHODS))
    return {id(getattr(getattr(method, "__wrapped__", method), "__code__", None)) for method in methods}


def _is_inlining(rule: Any) -> bool:
    return not _own_code(rule).isdisjoint(map(id, replays.inlined_code()))
