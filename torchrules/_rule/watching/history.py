"""Watch a derivative that may be differentiated or transposed, for values that lose their history.

A first derivative does not mind them. A higher one, or the transpose of this one, would be silently wrong.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchrules._errors import RuleError
from torchrules._rule.primitives.deferred import refuse_if_any
from torchrules._rule.reading.definition import Definition, Method
from torchrules._rule.reading.ops import (
    ESCAPES,
    PIECEWISE_CONSTANT,
    SMOOTH,
    TESTS_FINITENESS,
    Op,
    OpKind,
    taken_as_numbers,
    tensors_in,
)
from torchrules._rule.reading.packages import is_extension
from torchrules._rule.reading.reach import Reach
from torchrules._rule.record import Record
from torchrules._rule.watching.memory import aliases, base_of
from torchrules._rule.watching.run import by_place
from torchrules._rule.watching.shortcuts import Shortcuts
from torchrules._rule.watching.stand_ins import SEED
from torchrules._rule.watching.unreliable_ops import TANGENTS_WITHOUT_HISTORY, right_to_any_order
from torchrules._rule.watching.watcher import Watcher, is_inside_a_module
from torchrules._structures.dtypes import is_inexact
from torchrules._torch import dispatcher, eager, functorch, torchscript
from torchrules._torch.compiler import tracing
from torchrules._torch.functorch import ReverseLevel

#: What the shapes and dtypes of a method's arguments decide.
_READS_FORM = frozenset({"shape", "size", "dim", "ndim", "numel", "dtype", "device", "is_complex"})

_WORK_IN_TORCH = "Compute it in torch ops from the inputs or `out`, without detaching."
_KEPT = "Declare `recompute = True`, or compute it in the derivative from the inputs or `out`."
_DRAWN = "If it is drawn from no input, declare `random = True`."
_FROM_INPUTS = "Compute it in the derivative, from the inputs or `out`."
_STATE = f"{_FROM_INPUTS} If it is a constant, have forward detach them first."
_WITHOUT_A_TEST = "Do the same work for every value. torch.autograd.functional.jvp and hvp start from zeros."
_IN_REVERSE = "Write `vjp` in place of `jvp`, or write that op's tangent out."
OPAQUE_FIX = "Write it in torch ops, calling an opaque rule for each part that must leave torch."
COMMUNICATION_FIX = "Communicate in the derivative by applying a rule, whose own derivative is then used."

#: The numbers of the cuts that a value depends on.
Taint = frozenset[int]
#: A level of differentiation, and whether it is in forward mode.
Level = tuple[int, bool]


class HistoryCut(NamedTuple):
    """A place where `source` lost its history, so that no higher derivative may pass through it."""

    source: Tensor
    through: str
    fix: str


class HistoryWatcher(Watcher):
    """Watches a derivative, and follows each value that loses its history to the results that depend on it."""

    is_careful = keeps_history = True
    #: Whether Python has learnt more of a tensor than an argument's shape and dtype, and so may branch on values.
    may_branch = False
    #: Whether it has asked if a transposed value is finite, which tells nothing of the transpose's values.
    tests_finiteness = False

    def __init__(
        self,
        call: Record,
        method: Method,
        tensors: Sequence[Any],
        places: Sequence[int],
        wanted: Sequence[int],
        transposing: ReverseLevel | None,
    ) -> None:
        super().__init__(call, method, tensors, places, wanted)
        self.transposing = transposing
        self.grad_enabled = torch.is_grad_enabled()
        self.cuts: list[HistoryCut] = []
        #: Cuts into Python, NumPy or compiled code, from where a value may come back as anything.
        self.escaped: Taint = frozenset()
        #: In words, the first use of the transposed variables that autograd does not see.
        self.blind_use: str | None = None
        # Each tensor is held, so that its id stays its own.
        self._known: dict[int, tuple[Tensor, Taint]] = {}
        #: Cuts into raw bits, which come back when they are viewed as floating-point again.
        self._bits: Taint = frozenset()
        self._depth = functorch.depth()
        self._present = [tensor for tensor in self.given if tensor is not None]
        reached = {level for tensor in self._present for level in self._levels_of(tensor)}
        #: The levels that differentiate the method's results, apart from the one that is transposing it.
        self._levels = {
            (level, is_forward) for level, is_forward in reached if eager.is_recording(level, is_forward)
        }
        self._levels.discard((transposing.level if transposing else -2, False))
        for tensor in (*self._present, *(tensor for tensor in tensors if tensor is not None)):
            self._learn(tensor, frozenset())
        self._note_residuals()
        seeds = (own for own, place in zip(self.given, places) if place == SEED and own is not None)
        self._shortcuts = Shortcuts(
            [each for each in seeds if self._levels.intersection(self._levels_of(each))],
            is_linear=not call.definition.is_surrogate,
        )

    def _note_residuals(self) -> None:
        """Record a cut for each residual and constant output, since `forward` made them without history."""
        call, outcome = self.call, self.call.outcome
        results = by_place(self.places, self.given)[len(call.input_metas) :]
        named = {at: f"the residual `{name}`" for name, slot in outcome.residuals for at in slot.indices}
        named |= {at: f"the constant `{call.result_paths()[at]}`" for at in outcome.constants}
        for at, tensor in () if call.recompute and not call.recomputes_in_vain else enumerate(results):
            if at in named and at not in outcome.noise and tensor is not None:
                rule = call.definition
                cannot_rerun = rule.mutates or rule.random or rule.forward.opaque or call.recompute
                fix = _FROM_INPUTS if cannot_rerun else _DRAWN if outcome.effects.draws else _KEPT
                fix += " Keep a mask as a boolean tensor, which is a constant."
                is_consumed = len(call.input_metas) + at in call.consumed()
                self._learn(tensor, self._cut([tensor.clone() if is_consumed else tensor], named[at], fix))
        self._ticket = results[-1:] if outcome.has_ticket else []
        for tensor, at in zip(self.given, self.places):
            if at in outcome.varied:
                state = f"`{call.input_paths()[at]}`, which forward computes from its inputs"
                self._learn(tensor, self._cut(self._ticket, state, _STATE))
        if outcome.plain:
            self.escaped |= self._cut(self._ticket, outcome.plain, _FROM_INPUTS)

    def cuts_behind(self, value: object) -> list[HistoryCut]:
        found = self.escaped
        if isinstance(value, Tensor):
            # One that no op of the method made may be the sum of a tied tensor's shares.
            is_known = id(value) in self._known or any(aliases(value, t) for t, _ in self._known.values())
            found |= self._taint_of(value) | frozenset(() if is_known else range(len(self.cuts)))
        return [self.cuts[number] for number in sorted(found)]

    def call_method(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Run the method, also watching for calls of compiled code, which can use a tensor's memory with no op."""
        self._note_scripts()
        if self.reach.has_workers:
            self._escape_all("another thread or process, which cannot be watched", OPAQUE_FIX)
        is_wrapped = any(transform.key() != functorch.VMAP for transform in functorch.stack())
        if is_wrapped or tracing() or self.call.is_pure(self.method):
            return super().call_method(function, args, kwargs)
        profiler = sys.getprofile()
        if profiler is not None and not _can_be_restored(profiler):
            self._escape_all(
                "code that cannot be watched while a profiler runs", "Run it without the profiler."
            )
            return super().call_method(function, args, kwargs)
        sys.setprofile(self._see_call)
        try:
            return super().call_method(function, args, kwargs)
        finally:
            sys.setprofile(None)
            if profiler is not None:
                sys.setprofile(profiler) if callable(profiler) else profiler.enable()

    def _note_scripts(self) -> None:
        """Record a cut for TorchScript that the method may call and that detaches, since no op will show it."""
        if not (self.reach.scripts or self.structures):
            return
        lent = [value for _, value in self.structures.lent] if self.structures else []
        for script in Reach([self.method.function], self.call.definition.homes, lent).scripts:
            if name := torchscript.detaching_op(script):
                self._escape_all(f"TorchScript that uses `{name}`", _WORK_IN_TORCH)
                self.blind_use = f"it may call TorchScript that uses `{name}`" if self.transposing else None

    def _see_call(self, frame: FrameType, event: str, function: Any) -> None:
        is_foreign = (
            event == "c_call"
            and not self.inside_op
            and (is_extension(function) or function is eager.to_dlpack)
        )
        if is_foreign and not _inside_function():
            self._escape_all(f"`{function.__name__}`, which is compiled code and so is opaque", OPAQUE_FIX)

    def see(
        self, op: Op, operands: list[Tensor], func: Callable[..., Any], args: Sequence[Any], kwargs: Any
    ) -> Any:
        if self.transposing and self.method.name == "jvp":
            if op.name == "requires_grad" and self._has_own_tangent(args[:1]):
                return True  # Reverse mode is what was asked for, and the code must take that path.
            if op.name in ("register_hook", "retain_grad") and self._has_own_tangent(operands):
                raise self.call.definition.error(
                    self.method,
                    "cannot be transposed, since it differentiates through a hook, which forward mode skips.",
                    "Write `vjp` too.",
                )
        if not operands:
            result = super().see(op, operands, func, args, kwargs)
            reads_form = op.name in _READS_FORM and any(own is arg for own in self.given for arg in args[:1])
            self.may_branch |= not (reads_form or isinstance(result, Tensor))
            for tensor in tensors_in((result,)):
                self._learn(tensor, frozenset())
            return result
        # A gradient depends on a variable only through what is differentiated.
        is_engine = op.name == "grad" and op.runs_engine(args)
        used = op.operands([args[0], *args[2:]], kwargs) if is_engine else operands
        taint = frozenset().union(*map(self._taint_of, used))
        moving = self.transposing is not None and any(map(self.transposing.tracks, operands))
        # A tensor that is changed in place may be about to lose the history that its cut must lead to.
        sources = (
            [args[0].clone()] if op.name in ("detach_", "requires_grad_", "requires_grad=") else operands
        )
        may_take_numbers = op.name not in SMOOTH and op.kind in (OpKind.PLAIN, OpKind.RANDOM)
        numbers = taken_as_numbers(func, args, kwargs) if may_take_numbers and op.name != "apply" else []
        versions = eager.versions(operands)
        func = right_to_any_order(op, func) if self._levels else func
        result = super().see(op, operands, func, args, kwargs)
        results = tensors_in((args[0] if op.name in ("__setitem__", "data=", "requires_grad=") else result,))
        self.may_branch |= not (result is None or isinstance(result, Tensor))

        if not _inside_function():
            self._note_shortcut(self._shortcuts.see(op, operands, func, args, kwargs, result))
        if op.name == "register_hook":
            self._hook_lower_levels(operands[0], func, args[1:], kwargs)
        if op.kind in ESCAPES and op.name != "data":
            self.escaped |= taint
        if not _inside_function():  # A Function makes its own history.
            if moving and self.blind_use is None and self._hides_use(op, operands, results, numbers):
                where = "" if torch.is_grad_enabled() else " under `no_grad`"
                self.blind_use = f"it takes `{op.name.strip('_=')}` of it{where}"
            is_modules = self._is_modules_choice(operands)
            taint |= frozenset() if is_modules else self._cuts_by(op, sources, results, args, kwargs)
            for tensor, version in zip(operands, versions):
                if any(tensor is each for each in results) and eager.version(tensor) != version:
                    taint |= self._note_write(tensor, operands, moving)
            if op.name in TANGENTS_WITHOUT_HISTORY and self._has_own_tangent(operands):
                why = f"the tangent of `{op.name}`, whose derivative torch gets wrong"
                taint |= self._cut(operands, why, _IN_REVERSE)
            if numbers and not is_modules:
                taint |= self._cut(numbers, f"a tensor that `{op.name}` takes as a number", _WORK_IN_TORCH)
        if op.name in PIECEWISE_CONSTANT:
            taint = frozenset()
        for tensor in results:
            is_operand = any(tensor is operand for operand in operands)
            # `cpu` and `contiguous` may return their operand as it is.
            is_changed = is_operand and (
                taint != self._taint_of(tensor) or eager.versions(operands) != versions
            )
            self._learn(tensor, taint if is_inexact(tensor) else frozenset())
            if taint and is_changed and op.kind is not OpKind.AUTOGRAD:
                self._spread(tensor, taint)
        return result

    def apply(
        self, run: Callable[..., list[Tensor]], tensors: Sequence[Tensor], inner: Record
    ) -> list[Tensor]:
        """Run another rule, whose constant inputs and outputs are cuts."""
        results = super().apply(run, tensors, inner)
        self.inside_op = True
        try:
            varied, why = inner.differentiable(), f"a constant of {inner.name}"
            moving = [each for each in tensors if self._levels.intersection(self._levels_of(each))]
            constants = [each for at, each in enumerate(tensors) if at not in varied]
            held = [each for each in constants if any(each is other for other in moving)]
            shared = self._cut(held, why, _WORK_IN_TORCH)
            for at, result in enumerate(results):
                own = self._cut(moving, why, _WORK_IN_TORCH) if at in inner.outcome.constants else frozenset()
                if is_inexact(result):
                    self._learn(result, self._taint_of(result) | shared | own)
            if self.transposing and any(map(self.transposing.tracks, constants)):
                self.blind_use = self.blind_use or f"it passes it as {why}"
        finally:
            self.inside_op = False
        return results

    def note_collective(self, operands: list[Tensor]) -> None:
        super().note_collective(operands)
        if self.transposing is not None:
            raise not_transposed(self.call, self.method)
        if not _inside_function():
            self._escape_all("a collective", COMMUNICATION_FIX)

    def finish(self, results: list[Any]) -> list[Any]:
        owned = super().finish(results)
        for old, new in zip(results, owned):
            if new is not old:
                self._learn(new, self._taint_of(old))
        return owned

    def _note_shortcut(self, is_taken: Tensor | bool) -> None:
        if is_taken is False:
            return
        why = f"a test of `{self.method.parameters[0].name}`, which singles out the values that it has here"
        seeds = self._shortcuts.seeds
        if is_taken is True:
            self.escaped |= self._cut(seeds, why, _WITHOUT_A_TEST)
            self._shortcuts = Shortcuts([], False)
        # A tracer follows plain autograd whether or not that is going to be asked.
        elif any(level[0] and level in self._levels for each in seeds for level in self._levels_of(each)):
            error = functools.partial(
                no_higher_derivative, self.call.definition, self.method, why, _WITHOUT_A_TEST
            )
            refuse_if_any("shortcut", is_taken, error, [])

    def _hook_lower_levels(self, tensor: Tensor, register: Any, args: Sequence[Any], kwargs: Any) -> None:
        """Have a hook inside the method's own transform act on the next derivative too, as it would without one."""
        if functorch.level_of(tensor) > self._depth and not functorch.is_batched_anywhere(tensor):
            for layer in functorch.layers(tensor)[1:]:
                if layer.requires_grad and not (layer.is_leaf or any(layer is own for own in self.given)):
                    register(layer, *args, **kwargs)

    def _has_own_tangent(self, operands: Sequence[Tensor]) -> bool:
        """Whether the method itself is differentiating one of these in forward mode."""
        levels = (level for each in operands for level in eager.tangent_levels(each))
        return any((level, True) not in self._levels for level in levels)

    def _is_modules_choice(self, operands: list[Tensor]) -> bool:
        """Whether the op belongs to a module that the method is transforming, and acts on that transform's variables.

        What such an op detaches is a constant at every order, as it is without the rule.
        """
        if not self.structures or functorch.depth() <= self._depth:
            return False
        levels = (level for each in operands for level, _ in self._levels_of(each))
        return max(levels, default=0) > self._depth and is_inside_a_module()

    def _cuts_by(
        self, op: Op, operands: list[Tensor], results: list[Tensor], args: Sequence[Any], kwargs: Any
    ) -> Taint:
        if op.kind in ESCAPES and op.name != "data":
            self.escaped |= self._cut(
                operands, f"a value that left torch by `{op.name.strip('_')}`", _WORK_IN_TORCH
            )
            return frozenset()
        if op.name == "view" and any(isinstance(arg, torch.dtype) for arg in (*args, *kwargs.values())):
            self._bits |= self._taint_of(operands[0]) | self._cut(
                operands, "a value viewed as a dtype", _WORK_IN_TORCH
            )
            return self._bits
        if torch.is_inference_mode_enabled() or (self.grad_enabled and not torch.is_grad_enabled()):
            return self._cut(operands, "a value detached by `no_grad` or `inference_mode`", _WORK_IN_TORCH)
        if op.name == "backward" and not kwargs.get("create_graph") and self.grad_enabled:
            self.escaped |= self._cut(operands, "`backward` without create_graph", _WORK_IN_TORCH)
        inexact = list(filter(is_inexact, results))
        if not inexact or (op.name == "grad" and kwargs.get("create_graph")) or op.name == "apply":
            return frozenset()
        lost = self._levels.difference(
            *(self._levels_of(result, not any(result is t for t in operands)) for result in inexact)
        )
        detached = [tensor for tensor in operands if lost and not lost.isdisjoint(self._levels_of(tensor))]
        how = "`autograd.grad` without create_graph" if op.name == "grad" else f"`{op.name.rstrip('=')}`"
        if op.kind is OpKind.UNKNOWN and not detached and dispatcher.lacks_derivative(inexact):
            detached = operands
        return self._cut(detached, f"a value detached by {how}", _WORK_IN_TORCH)

    def _note_write(self, target: Tensor, operands: list[Tensor], moving: bool) -> Taint:
        """The cuts made by a write that also changes tensors which autograd does not know to be views of `target`."""
        bases = _bases_of(target)
        others = [
            other
            for other, _ in self._known.values()
            if aliases(other, target)
            and any(bases.get(level, base) is not base for level, base in _bases_of(other).items())
        ]
        if self.transposing and (
            (moving and (others or not torch.is_grad_enabled())) or any(map(self.transposing.tracks, others))
        ):
            self.blind_use = (
                self.blind_use or "it writes under `no_grad`, or through `.data` or a detached alias"
            )
        lost = [each for each in (*operands, *others) if self._levels.intersection(self._levels_of(each))]
        return self._cut(
            lost if others else (), "a write through `.data` or a detached alias", _WORK_IN_TORCH
        )

    def _hides_use(
        self, op: Op, operands: list[Tensor], results: list[Tensor], numbers: list[Tensor]
    ) -> bool:
        assert self.transposing is not None
        if op.name in TESTS_FINITENESS:
            self.tests_finiteness = self.may_branch = True
            return False
        if op.makes_dual:  # Forward mode is linear in the tangent, and keeps its history.
            return self.transposing.tracks(operands[0])
        is_number = any(map(self.transposing.tracks, numbers))
        return op.name == "data=" or is_number or not any(map(self.transposing.tracks, results))

    def _levels_of(self, tensor: Tensor, inherited: bool = False) -> list[Level]:
        """The levels that differentiate the tensor. A history that starts at the tensor is not `inherited`."""
        levels = [(level, True) for level in eager.tangent_levels(tensor)]
        for layer in map(functorch.under_legacy_vmap, functorch.layers(tensor)):
            level = functorch.level_of(layer)
            if level != -2 and layer.requires_grad and not (inherited and layer.is_leaf):
                levels.append((max(level, 0), False))
        return levels

    def _taint_of(self, tensor: Tensor) -> Taint:
        if id(tensor) not in self._known:
            self._learn(tensor, self._taint_of_stranger(tensor))
        return self._known[id(tensor)][1]

    def _taint_of_stranger(self, tensor: Tensor) -> Taint:
        """The cuts behind a tensor that no op was seen to make: a constant, a wrapper, an alias, or a side door."""
        if not is_inexact(tensor):
            return frozenset()
        for layer in functorch.layers(tensor)[1:]:
            if id(layer) in self._known and functorch.level_of(tensor) > self._depth:
                return self._known[id(layer)][1]
        if any(aliases(door, tensor) for door in self.call.outcome.effects.side_doors):
            return self._cut(self._ticket, "a tensor that forward left outside its results", _FROM_INPUTS)
        twins = [(other, taint) for other, taint in self._known.values() if aliases(other, tensor)]
        if not twins:  # Code that was not seen may have made it, from anything.
            is_unseen = tensor.grad_fn is not None or self.is_blind
            return frozenset(range(len(self.cuts) * is_unseen))
        moves = self.transposing.tracks if self.transposing else None
        if moves and not moves(tensor) and any(moves(other) for other, _ in twins):
            self.blind_use = self.blind_use or "it makes an alias of it with no history, as `Variable` does"
        own = set(self._levels_of(tensor, inherited=True))
        detached = [other for other, _ in twins if self._levels.intersection(self._levels_of(other)) - own]
        cut = self._cut(detached, "an alias with no history, such as `Variable` makes", _WORK_IN_TORCH)
        return cut.union(*(taint for _, taint in twins))

    def _learn(self, tensor: Tensor, taint: Taint) -> None:
        self._known[id(tensor)] = tensor, taint
        # A transform that the method has opened will take these out.
        for layer in functorch.layers(tensor)[1:]:
            if id(layer) not in self._known:
                self._known[id(layer)] = layer, taint

    def _spread(self, tensor: Tensor, taint: Taint) -> None:
        """Give the cuts of a tensor that was changed in place to every view of its memory."""
        for key, (other, own) in self._known.items():
            if aliases(other, tensor):
                self._known[key] = other, own | taint

    def _escape_all(self, through: str, fix: str) -> None:
        self.escaped |= self._cut(self._present, through, fix)

    def _cut(self, sources: Sequence[Tensor], through: str, fix: str) -> Taint:
        first = len(self.cuts)
        for source in filter(is_inexact, sources):
            # A transform that the method has opened will have ended when the cut is used.
            own = next(
                each for each in functorch.layers(source) if -1 <= functorch.level_of(each) <= self._depth
            )
            self.cuts.append(HistoryCut(own, through, fix))
        return frozenset(range(first, len(self.cuts)))


def no_higher_derivative(definition: Definition, method: Method, through: str, fix: str) -> RuleError:
    if definition.is_converted:
        return RuleError(
            f"from_function({definition.name}) has no higher derivatives, since nothing says what the values "
            "on its ctx depend on.\nWrite the Function as a Rule."
        )
    return definition.error(
        method, f"cannot be differentiated: a higher derivative would pass through {through}.", fix
    )


def not_transposed(call: Record, method: Method) -> RuleError:
    mode = "reverse mode" if method.name == "jvp" else "forward mode"
    return call.definition.error(
        method,
        f"belongs to a rule that communicates, so {mode} cannot be derived from it on one rank.",
        f"Write `vjp` and `jvp`, or keep this rule out of {mode}.",
    )


def _bases_of(tensor: Tensor) -> dict[int, Tensor]:
    """For each level with an autograd of its own, the tensor of which it knows this one to be a view."""
    layers = (layer for layer in functorch.layers(tensor) if not functorch.is_batched(layer))
    return {functorch.level_of(layer): base_of(layer) for layer in layers}


def _inside_function() -> bool:
    """Whether an `autograd.Function` is running, which alone switches both kinds of differentiation off."""
    return not (torch.is_grad_enabled() or eager.tangents_enabled() or torch.is_inference_mode_enabled())


def _can_be_restored(profiler: Any) -> bool:
    """Whether `sys.setprofile` can install this profiler again. It cannot for most that are written in C."""
    return isinstance(getattr(profiler, "__func__", profiler), type(_can_be_restored)) or hasattr(
        profiler, "enable"
    )
