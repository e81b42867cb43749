"""One run of a method that is not closed, with every op watched."""

import contextlib
import functools
import operator
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from torchrules._errors import RuleError
from torchrules._rule.reading.blame import GENERATED
from torchrules._rule.reading.definition import DERIVATIVES, Method
from torchrules._rule.reading.failures import Untraceable, explain_failure, needs_values
from torchrules._rule.reading.ops import (
    ESCAPES,
    POWERS,
    ROUTINE,
    UNRELIABLE,
    WRITES_UNCOUNTED,
    Op,
    OpKind,
    norm_arguments,
    op_of,
    tensors_in,
)
from torchrules._rule.reading.places import (
    Change,
    Items,
    Place,
    changed_keys,
    changes,
    places_of,
    places_within,
    starts_with,
)
from torchrules._rule.reading.proof import Does
from torchrules._rule.reading.reach import Reach
from torchrules._rule.record import Record
from torchrules._rule.watching import draws
from torchrules._rule.watching.as_eager import as_eager
from torchrules._rule.watching.buffers import OutsideTensors, refuse_other_results
from torchrules._rule.watching.checkpoints import is_checkpointed
from torchrules._rule.watching.evaluations import Evaluations
from torchrules._rule.watching.identity import (
    give_themselves,
    refuse_copies_of_known,
    refuse_stand_ins_as_keys,
    refuse_variables_of_known,
)
from torchrules._rule.watching.lending import Lending
from torchrules._rule.watching.memory import aliases, counting_writes, is_borrowed
from torchrules._rule.watching.own_autograd import OwnAutograd
from torchrules._rule.watching.reruns import Repeats, with_hooks_writes
from torchrules._rule.watching.run import by_place
from torchrules._rule.watching.shield import Shield
from torchrules._rule.watching.stand_ins import SEED, requiring_grad, stand_ins
from torchrules._rule.watching.unreliable_ops import power, reliably
from torchrules._rule.watching.writes import StructureArguments, has_derivatives_writes
from torchrules._structures.appearance import detached
from torchrules._structures.arguments import around_transforms, calls_under_way
from torchrules._structures.classes import is_plain_value
from torchrules._structures.dtypes import is_inexact
from torchrules._structures.layout import Constant
from torchrules._structures.tree import flatten, rebuild
from torchrules._torch import dispatcher, eager, functorch
from torchrules._torch.compiler import assigned_attributes, tracing
from torchrules._torch.containers import MODULE_CALL
from torchrules._torch.frames import never_compile
from torchrules._torch.op_mode import pop_mode, push_mode
from torchrules._torch.replays import active_modes
from torchrules._torch.sharding import is_distributed

_APPLY = Op("apply", OpKind.PLAIN)


class _Uncatchable(BaseException):
    """Carries an op's error past the method's handlers."""


class Watcher(Lending, TorchFunctionMode):
    """A run of a method that sees each of its ops once. A rule that the method applies counts as one op."""

    #: Whether anything has happened that `finish` must look into.
    is_eventful = False
    #: Whether the method's results may be differentiated with respect to its arguments.
    keeps_history = False
    applies_rules = False
    #: Whether floating-point values have been turned into Python's or NumPy's.
    left_torch = False
    #: What the method has assigned to in its arguments.
    writes: Sequence[Change] = ()
    structures: StructureArguments | None = None
    #: Where that matters, the ids of the plain tensors under those that ops have read.
    read: set[int]
    _own_autograd: OwnAutograd | None = None
    _outside: OutsideTensors | None = None
    _repeats: Repeats | None = None
    evaluations: Evaluations | None = None
    #: Whether code that it has transformed has put a hook on a tensor.
    _has_hooks = False
    _unreadable: Sequence[tuple[Tensor, str]] = ()
    _kept: Sequence[tuple[Place, Any]] = ()
    _copies: Sequence[tuple[str, list[tuple[Place, Any]]]] = ()
    #: In compiled code, the attributes that each tensor had.
    _attributes: Sequence[dict[str, Any]] = ()
    #: If it knows an input by its identity, how many transforms were open at its start.
    _known_from: int | None = None
    #: The zeros that its transforms have given for tensors that got no gradient, by id.
    _zeros: Mapping[int, Tensor] = {}
    #: Whether its code may catch the error of an op that has no values, or those of several examples.
    _watches_errors = False
    shield: Shield | None = None

    def __init__(
        self,
        call: Record,
        method: Method,
        tensors: Sequence[Any],
        places: Sequence[int],
        wanted: Sequence[int] = (),
    ) -> None:
        self.call, self.method, self.places, self.tensors, self.wanted = call, method, places, tensors, wanted
        self.reach = reach = call.definition.reach()
        effects = call.outcome.effects
        self._unreadable = effects.unreadable
        is_simple = call.has_plain_arguments and not (call.attributes or self._unreadable or effects.memoized)
        if is_simple and not (method.opaque or reach.is_notable or call.comparison):
            self.given = stand_ins(tensors, places, call.appearances, self.keeps_history)
        else:
            self._prepare_for_more(is_simple)
        self._fit_stand_ins()
        is_derivative = method.name in DERIVATIVES
        if is_derivative:
            self._recall_forward()
        if call.ties or (
            is_derivative and (effects.left or call.state or self.structures or reach.is_notable)
        ):
            self._own_autograd, self.is_careful = OwnAutograd(call, method, self.given, places), True
        if call.defers_forward if method.name == "forward" else call.defers_derivative:
            self._attributes = [{} if own is None else dict(vars(own)) for own in self.given]

    @classmethod
    def preset(cls, call: Record, method: Method | None, places: Sequence[int]) -> type:
        """For the fast path, a class whose instances cost nothing to make. It sets their tensors and `reach`."""
        members = {
            "call": call,
            "method": method,
            "places": places,
            "wanted": (),
            "__init__": object.__init__,
        }
        return type(cls.__name__, (cls,), members)

    def _prepare_for_more(self, is_simple: bool) -> None:
        """Prepare a run in which there is more to see than ops: structures, attributes or opaque memory."""
        call, tensors = self.call, self.tensors
        self.is_eventful, self.appearances = True, call.appearances
        if not is_simple:
            self.structures = StructureArguments(
                call.originals, call.leaves if self.method.name == "forward" else ()
            )
            self.argument = self.structures.lend
            self.read = set()
            self.is_careful = True
            if call.carried:
                carried = self.structures.lend(call.carried, by_place(self.places, tensors))
                self.appearances = {**call.appearances, **carried}
        if self.method.opaque:
            self.lend_plain_tensors(self.appearances)
        else:
            self.given = stand_ins(tensors, self.places, self.appearances, self.keeps_history)

    def _fit_stand_ins(self) -> None:
        """Give the stand-ins the `requires_grad` and the identities that a Function's method would find."""
        call, method, places, wanted = self.call, self.method, self.places, self.wanted
        is_derivative = method.name in DERIVATIVES
        is_plain = not (self.keeps_history or functorch.depth())
        if call.traced and is_plain and not (method.opaque or tracing()):
            self.given = requiring_grad(
                self.given, [at in wanted and (is_derivative or at not in call.writable) for at in places]
            )
        if is_derivative and is_plain and call.outcome.residuals:
            self.given = [
                detached(own) if self.is_residual(at) and own.requires_grad else own
                for at, own in enumerate(self.given)
            ]
        if is_derivative and call.is_transformed and call.outcome.residuals and not call.definition.consumes:
            # `set_rng_state` cannot take a wrapper.
            self.given = [
                functorch.raw(own) if self.is_residual(at) and _needs_no_wrapper(own) else own
                for at, own in enumerate(self.given)
            ]
        if call.is_transformed and not (is_derivative or method.opaque):
            # Under the wrappers is the caller's own tensor, which must not be taken for one that `forward` stored.
            self.given = [
                detached(own) if own is tensor and place in wanted and place not in call.writable else own
                for own, tensor, place in zip(self.given, self.tensors, places)
            ]
        if call.themselves:
            self.lend_instead(give_themselves(self, self.keeps_history))
            if not call.definition.is_converted:
                self._known_from, self.is_careful = functorch.depth(), True
        if call.ties:
            firsts: dict[int, Tensor] = {}
            pairs = [(own, call.ties.get(place, place)) for own, place in zip(self.given, places)]
            self.given = [own if place == SEED else firsts.setdefault(place, own) for own, place in pairs]

    def _recall_forward(self) -> None:
        """Note what a derivative may neither find changed since its `forward`, nor change itself."""
        call, outcome = self.call, self.call.outcome
        if (outcome.effects.read or outcome.effects.filled) and not tracing():
            outside = OutsideTensors(call, self.method, self.reach.has_extension)
            if not outside.is_empty:
                self._outside, self.is_careful, self.is_eventful, self.read = outside, True, True, set()
        if outcome.residuals and not call.is_last_use:
            self._note_kept_buffers()
        if outcome.copies:
            self._copies = [
                (path, [(each, each.read()) for each in places_of(part)]) for path, part in outcome.copies
            ]

    def note_changed(self, positions: Sequence[int]) -> None:
        """Note that these tensors have changed since `forward`, so that the method must not read them."""
        for at in positions:
            why = f"`{self.path_of(at)}`, which has been changed in place since forward ran"
            self._unreadable = [*self._unreadable, (self.given[at], why)]

    def _note_kept_buffers(self) -> None:
        """Note what is in the residuals that hold no tensor, which the next run of the derivative needs as they are."""
        slots = [slot for _, slot in self.call.outcome.residuals if slot.kind == "structure"]
        values = tuple(node.value for slot in slots for node in slot.nodes() if isinstance(node, Constant))
        shared = (
            {*self.call.tensor_free_parts(), *(id(place.owner) for place, _ in self.reach.contents)}
            if values
            else ()
        )
        if places := places_within(values, self.call.definition.homes, shared):
            self._kept, self.is_eventful = [(place, place.read()) for place in places], True

    def reaches(self) -> list[Reach]:
        return [self.reach, self.structures.reach] if self.structures else [self.reach]

    def parts(self) -> dict[str, Any]:
        return self.structures.parts() if self.structures else {}

    def call_method(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if self.is_eventful:
            function = functools.partial(self.surround, function)
        call = self.call
        may_lack_values = functorch.depth() or (call.traced and tracing())
        if may_lack_values and call.definition.reach(call.brought()).catches:
            self._watches_errors = self.is_careful = True
        push_mode(self)
        try:
            return function(*args, **kwargs)
        except _Uncatchable as stop:
            explain_failure(call.definition, self.method, stop.args[0])
            raise Untraceable(
                f"{call.name}.{self.method.name} may catch an error that vmap or a tracer raises for all values "
                f"at once: {stop}\nDecorate `{self.method.name}` with @torchrules.opaque."
            ) from stop.args[0]
        finally:
            pop_mode()
            if self.shield:
                self.shield.lift()
            if self._kept:  # A backward pass that fails may be tried again.
                self._note_used_up()

    def surround(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run the method, also seeing what no op shows: writes to arguments, other generators, and C++ collectives."""
        self.inside_op = True
        if self.structures:
            if self.method.name in DERIVATIVES and (
                self.call.comparison or has_derivatives_writes(self.call)
            ):
                self.structures.catch_up_counts(self.call, self.method)
            attributes = [attributes for _, attributes in self.appearances.values()]
            self.structures.start(self.call.definition.homes, attributes)
            refuse_copies_of_known(self, self.structures)
        reaches = self.reaches()
        sources = [place.holder for reach in reaches for place in reach.generators]
        if self.is_blind:
            sources += draws.sources_for(self.given, {})
        sources = [] if tracing() else sources
        if self.method.name == "forward" and is_checkpointed() and not tracing():
            draws.replay_at_start(reaches)
        if sources:
            function = functools.partial(draws.watched, self, None, sources, function)
        if any(reach.has_extension or (reach.unread_packages and self.method.opaque) for reach in reaches):
            self.expose_all()
        self.note_start()
        if self._may_share_evaluations(reaches):
            self.evaluations, self.is_careful = Evaluations(self), True
            function = functools.partial(self.evaluations.watch, function)
        if any(reach.is_distributed for reach in reaches) and is_distributed():
            function = functools.partial(self._dispatching, function)
        comparison = self.call.comparison
        if (
            self.method.name in DERIVATIVES
            and self.call.outcome.effects.written
            and not (comparison and comparison.is_trial)
        ):
            self._repeats = Repeats(self)
            function = around_transforms(self._repeats.noting)(function)
        with comparison.around(self) if comparison else contextlib.nullcontext():
            self.inside_op = False
            try:
                returned = function(*args, **kwargs)
            finally:
                self.inside_op = True
            return self._out_of_buffers(returned) if comparison and comparison.is_trial else returned

    def _out_of_buffers(self, returned: Any) -> Any:
        """What a trial returned, in no memory that is about to be put back."""
        try:
            leaves, layout = flatten(returned, "out", whole=is_plain_value)
        except RuleError:  # Reading it will say what is wrong.
            return returned
        held = [each for reach in self.reaches() for each in reach.tensors if self.index_of(each) is None]
        copies = [each.clone() if is_borrowed(each, held) else each for each in leaves]
        return returned if all(map(operator.is_, copies, leaves)) else rebuild(layout, copies)

    def _may_share_evaluations(self, reaches: list[Reach]) -> bool:
        """Whether `forward` may call a module that a derivative then differentiates, and must find the same."""
        call, definition = self.call, self.call.definition
        if (call.comparison and call.comparison.is_trial) or tracing() or self.is_blind:
            return False
        if self.method.name in DERIVATIVES:
            return bool(call.outcome.effects.evaluations)
        if not call.differentiated or definition.is_surrogate or definition.is_converted:
            return False
        has_modules = any(reach.has_modules for reach in reaches)
        return has_modules and definition.reach_of_derivatives(self.reach, ()).may_differentiate

    def _dispatching(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with dispatcher.Dispatched(self.dispatched):
            return function(*args, **kwargs)

    def note_start(self) -> None:
        """Take note of anything more that `surround` should compare afterwards."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_dynamo_compiling() or self.inside_op or (func in ROUTINE and not self.is_careful):
            return func(*args, **kwargs) if kwargs else func(*args)
        op = op_of(func)
        if (func in ROUTINE and not self.is_careful) or (
            op.kind is OpKind.METADATA and not self.keeps_history
        ):
            return func(*args, **(kwargs or {}))
        if op.name == "requires_grad" and not (self.keeps_history or functorch.depth()) and func(*args):
            return True  # The shield has nothing to add.
        return self.as_one_op(op, func, args, kwargs or {})

    def as_one_op(self, op: Op, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self.inside_op = self.is_eventful = True
        try:
            operands = op.operands(args, kwargs)
            if self._known_from is not None and functorch.depth() > self._known_from:
                refuse_variables_of_known(self, operands, self._known_from)
            if self._outside:
                run = functools.partial(self.see, op, operands, func, args, kwargs)
                result = self._outside.follow(op, operands, run)
            else:
                result = self.see(op, operands, func, args, kwargs)
            if op.name == "zeros_like" and self.structures and eager.fills_absent_gradient(sys._getframe(2)):
                self._zeros = {**self._zeros, id(result): result}
            if self.shield and self.shield.claimed:
                self.is_careful = True
                self.shield.follow(op, operands, result)
            self.differentiates |= op.runs_engine(args) or op.makes_dual
            self.is_careful |= op.makes_dual
            if under_way := calls_under_way():
                self.transformed = {*self.transformed, *under_way}
                self._has_hooks |= op.name == "register_hook"
            if self.evaluations:
                self.evaluations.see(op, operands, result)
            if self._own_autograd:
                if norm := norm_arguments(op, func, args, kwargs):
                    operands = self._own_autograd.without_statistics(operands, norm)
                self._own_autograd.see(op, operands, args, result)
            return result
        except RuntimeError as error:
            if self._watches_errors and _is_for_all_values(error, op.operands(args, kwargs)):
                raise _Uncatchable(error) from None
            raise
        finally:
            self.inside_op = False

    def apply(
        self, run: Callable[..., list[Tensor]], tensors: Sequence[Tensor], inner: Record
    ) -> list[Tensor]:
        """Run another rule, which the method applies to these tensors, as one op."""
        self.applies_rules = True
        outer, _enclosing.outer = _enclosing.outer, self
        try:
            return self.as_one_op(_APPLY, run, tensors, {})  # type: ignore[no-any-return]
        finally:
            _enclosing.outer = outer

    def see(
        self, op: Op, operands: list[Tensor], func: Callable[..., Any], args: Sequence[Any], kwargs: Any
    ) -> Any:
        """Carry out one op, which reads the values of `operands`."""
        if op.name == "clone" and self._unreadable and (why := self._why_unreadable(operands[0])):
            self._unreadable = [*self._unreadable, (copy := func(*args, **kwargs), why)]
            return copy
        if self.is_careful:
            self._note_reads(operands, op.kind is OpKind.AUTOGRAD or op.makes_dual)
        if self.call.forbidden and not self.detaches(op):
            self._refuse_options(operands)
        if functorch.depth() and args:
            func = as_eager(op.name, func)
        if op.kind in ESCAPES and operands:
            self.left_torch |= is_inexact(operands[0]) and op.name != "data"
            if op.kind is not OpKind.NUMBERS:
                self._zeros = {
                    key: each for key, each in self._zeros.items() if not aliases(each, operands[0])
                }
            if op.name == "data":
                data = func(*args)  # Of a transform's wrapper it is detached only at that transform's level.
                return self.lend_data(data.detach() if functorch.level_of(data) > 0 else data)
            args = args if op.kind is OpKind.NUMBERS else [self.lend_memory(op, args[0]), *args[1:]]
        elif op.kind is OpKind.AUTOGRAD:
            self.shield = self.shield or Shield(self)
            if self._has_hooks and op.runs_engine(args):
                func = functools.partial(with_hooks_writes, self, func)
            return self.shield.run(op, func, args, kwargs)
        elif op.kind in (OpKind.RANDOM, OpKind.UNKNOWN):
            return self._run_unknown(op, func, args, kwargs)
        elif op.name in UNRELIABLE:
            return reliably(self, op, func, *args, **kwargs)
        elif op.name in POWERS:
            return power(op, func, *args, **kwargs)
        return func(*args, **kwargs)

    def dispatched(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Carry out one op as it reaches torch's dispatcher."""
        if dispatcher.communicates(op) and _enclosing.outer is not self:
            self.note_collective(tensors_in(args))
            for tensor in tensors_in(args[:1]) if op.overloadpacket.__name__.endswith("_") else ():
                if (at := self.position_of(tensor)) is not None and not self.has_copy(at):
                    self.note_change(at)
        return op(*args, **kwargs)

    def note_collective(self, operands: list[Tensor]) -> None:
        self.communicates = True

    def is_routine(self, results: Sequence[Any]) -> bool:
        """Whether `finish` would find nothing to do."""
        if self.is_eventful:
            return False
        for result in results:  # noqa: SIM110 (a generator would double the cost)
            if is_borrowed(result, self.call.definition.reach().tensors):
                return False
        return True

    def finish(self, results: list[Any]) -> list[Any]:
        """The method's results, none of which lives in memory that a later run may write over."""
        if self.call.forbidden:
            self._refuse_options(tensors_in(results))
        if self._unreadable:
            self._note_reads(tensors_in(results))
        for at, before in enumerate(self._attributes):
            if self.is_input(at) and (names := changed_keys(before, vars(self.given[at]))):
                for name in assigned_attributes(self.given[at]).intersection(names):
                    raise self._lost_write(f"{self.path_of(at)}.{name}", "it has only a copy of that here")
        for path in (path for path, before in self._copies if changes(before)):
            raise self._lost_write(path, "it has only a copy of that here")
        if self.is_eventful:
            if self.shield:
                self.shield.refuse_lost_gradients()
            self.check_loans(results)
            draws.check(self)
            repeats = self._repeats.take_back() if self._repeats else []
            if self.structures:
                self.writes = self.structures.settle(self._lost_write, self._is_stale, self.lacks_history)
                if self.writes and self.method.name in DERIVATIVES:
                    self.structures.note_derivatives_writes(self.writes)
            if self._own_autograd:
                self._own_autograd.finish(self, self.structures, [*self.writes, *repeats], self.reach)
            if self.evaluations and self.method.name in DERIVATIVES:
                self.evaluations.check()
            if self.method.name in DERIVATIVES and self.call.outcome.effects.memoized:
                refuse_other_results(self, self.read)
            if self._outside:
                self._outside.finish(self.read, tensors_in(results))
            if (outer := _enclosing.outer) is not None:
                outer.absorb(self)
        if self.call.callers and self.method.name in DERIVATIVES:
            refuse_stand_ins_as_keys(self, [*self.writes, *self.reach.changes()])
        if self.method.proof().does is Does.ANYTHING or self.structures or self._kept:
            held = [*self.call.definition.reach().tensors, *self.outsiders()]
            results = [result.clone() if is_borrowed(result, held) else result for result in results]
        return results

    def _note_used_up(self) -> None:
        for change in changes(self._kept):
            is_logged = isinstance(change.place, Items) and starts_with(change.after, change.before)
            if not is_logged and self.call.outcome.used_up is not None:
                self.call.outcome.used_up.append(change)

    def is_blank(self, value: object) -> bool:
        """Whether it is zeros that a transform gave in place of a gradient, and that nothing has written to."""
        return id(value) in self._zeros and not (eager.version(self._zeros[id(value)]) or self.is_blind)

    def absorb(self, inner: "Watcher") -> None:
        """Count the draws and collectives of a rule that this method applied as its own."""
        self.communicates |= inner.communicates
        for source, states in inner.draws.items():
            self.draws = {**self.draws, source: self.draws.get(source, set()) | states}

    def outsiders(self) -> Sequence[Tensor]:
        """The tensors from outside that ops were seen to use."""
        return ()

    def detaches(self, op: Op) -> bool:
        """Whether the op says that a constant is meant, as `detach` does in code that autograd could follow."""
        return op.name in ("detach", "data") and not self.method.opaque

    def _refuse_options(self, tensors: list[Tensor]) -> None:
        """Raise if one of these is part of an option and needs a gradient, which it would not get."""
        call, is_derivative = self.call, self.method.name in DERIVATIVES
        for own, place in (
            zip(self.given, self.places) if call.forbids_in_derivative or not is_derivative else ()
        ):
            if place in call.forbidden and any(functorch.raw(each) is functorch.raw(own) for each in tensors):
                raise self.captured(f"`{call.input_paths()[place]}`, which is part of an option")

    def captured(self, what: str) -> RuleError:
        return self.call.definition.error(
            self.method,
            f"uses {what}, but does not take it as an input.",
            "Make it (or the module or closure that holds it) a positional parameter of forward and return its "
            "gradient, or detach it beforehand if it is a constant.",
        )

    def _why_unreadable(self, tensor: Tensor) -> str | None:
        # What `forward` stored may be an input, which the method can read as that.
        is_same = aliases if self.position_of(tensor) is None else operator.is_
        bare = functorch.raw(tensor)
        return next((why for hidden, why in self._unreadable if is_same(functorch.raw(hidden), bare)), None)

    def _note_reads(self, operands: list[Tensor], are_variables: bool = False) -> None:
        for tensor in operands:
            if self.structures or self._outside:
                self.read.add(id(functorch.raw(tensor)))
            if self._unreadable and not are_variables and (why := self._why_unreadable(tensor)):
                fix = "Have forward return what the derivative needs with torchrules.keep."
                raise self.call.definition.error(self.method, f"reads {why}.", fix)
            if self.loans:
                self.note_use(tensor)

    def _run_unknown(self, op: Op, func: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Any:
        sources = [] if tracing() else draws.sources_for(tensors_in(args), kwargs)
        if op.name in WRITES_UNCOUNTED and not tracing():
            func = functools.partial(counting_writes, func)
        if op.kind is OpKind.RANDOM:
            has_drawn = self.call.outcome.effects.draws and not self.call.definition.forward.opaque
            if self.method.name in DERIVATIVES and has_drawn:
                # So a vmap that forbids draws came later, and each row of its Jacobian belongs to that one draw.
                func = functorch.same_draws()(func)
            draws.note_hidden_dropout(self, op.name, args)
        elif is_distributed():
            func = functools.partial(self._dispatching, func)
        return draws.watched(self, op.name, sources, func, *args, **kwargs)

    def _lost_write(self, path: str, why: str) -> RuleError:
        return self.call.definition.error(
            self.method,
            f"assigns to `{path}`, but {why}, so the write would be lost.",
            "Return the new value and assign it outside the rule, or keep such state in a global.",
        )

    def lacks_history(self, tensor: Tensor) -> bool:
        """Whether the method may have computed it from what is being differentiated, and would again."""
        return is_inexact(tensor) and not self.draws

    def _is_stale(self, old: Tensor, now: Any) -> bool:
        source = next((tensor for own, tensor in zip(self.given, self.tensors) if own is old), old)
        return id(functorch.raw(old)) in self.read and not (isinstance(now, Tensor) and aliases(source, now))


never_compile(Watcher.__torch_function__)


def _needs_no_wrapper(tensor: Tensor) -> bool:
    """Whether it has no derivative and no attribute, and is the same for every example."""
    return not (is_inexact(tensor) or vars(tensor) or functorch.is_batched_anywhere(tensor))


def _is_for_all_values(error: RuntimeError, operands: list[Tensor]) -> bool:
    """Whether an op's error may be one that a plain call on one example would not raise."""
    is_batched = any(map(functorch.is_batched_anywhere, operands))
    return not isinstance(error, RuleError) and (is_batched or (tracing() and needs_values(error)))


class _Enclosing(threading.local):
    #: The watcher of the method that is applying a rule just now.
    outer: Watcher | None = None


_enclosing = _Enclosing()


def enclosing() -> Watcher | None:
    """The watcher of the method that applied the rule which is running."""
    return _enclosing.outer


def current() -> Watcher | None:
    """The watcher of the method whose own code is running."""
    for mode in reversed(active_modes()) if eager.function_mode_active() else ():
        if isinstance(mode, Watcher):
            return None if mode.inside_op else mode
    return None


def is_inside_a_module() -> bool:
    """Whether the method that is running is in the middle of calling a module."""
    frame: Any = sys._getframe()
    while frame.f_code is not MODULE_CALL:
        if frame.f_code is Watcher.call_method.__code__ or frame.f_code.co_filename.startswith(GENERATED):
            return False
        if (frame := frame.f_back) is None:
            return False
    return True
