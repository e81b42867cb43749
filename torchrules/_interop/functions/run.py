"""One run of a Function's forward on plain tensors, and the derivatives at that point."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchrules._errors import RuleError
from torchrules._interop.functions.by_hand import (
    ReusableContext,
    among,
    as_tuple,
    is_differentiable,
    run_backward,
    seed_for,
    with_defaults,
)
from torchrules._rule import autocast
from torchrules._rule.markers import Kept
from torchrules._rule.primitives import transpose
from torchrules._rule.primitives.deferred import refuse_if_any
from torchrules._rule.primitives.primitive import Seeds
from torchrules._rule.projection import cast_like
from torchrules._rule.reading.failures import Untraceable
from torchrules._rule.reading.reach import Reach
from torchrules._rule.reading.slots import Meta, Slot, meta_of, take
from torchrules._rule.watching import watcher
from torchrules._rule.watching.history import not_transposed
from torchrules._rule.watching.memory import Checksum, aliases
from torchrules._rule.watching.second_run import taken_back
from torchrules._rule.watching.writes import StructureArguments
from torchrules._structures.appearance import detached
from torchrules._structures.dtypes import is_inexact
from torchrules._structures.layout import Branch, ByReference
from torchrules._structures.tree import flatten, leaf_paths, parts_by_path, rebuild
from torchrules._torch import dynamo, eager, function_context, functorch
from torchrules._torch.compiler import tracing
from torchrules._torch.function_context import Context
from torchrules._torch.probes import unobserved


class Application(ByReference):
    """One uncompiled call. The rule is applied to this and to the tensors that need following."""

    def __init__(self, args: Sequence[Any]) -> None:
        #: For each output that is an argument changed in place, that argument's position.
        self.dirty_outputs: dict[int, int] = {}
        #: Each run's outputs that hold no tensor, by position. They go round the rule, whose vmap cannot stack them.
        self.python_outputs: dict[int, list[Any]] = {}
        #: The arguments that the Function gets as they are, since nothing in them is differentiated or batched.
        self.given = {at: arg for at, arg in enumerate(args) if not _takes_part(arg)}
        #: The others that hold tensors, of which it gets copies.
        self.holders = {
            at: arg for at, arg in enumerate(args) if at not in self.given and not isinstance(arg, Tensor)
        }

    def shared(self) -> list[Any]:
        return [*self.given.values(), *self.holders.values()]

    def apply(self, apply_rule: Callable[..., Any], args: Sequence[Any]) -> Any:
        """What the Function would have returned."""
        # One structure, so that a module argument shares its parameters with those passed beside it.
        leaves: list[Tensor] = []
        self.slot = take([None if at in self.given else arg for at, arg in enumerate(args)], "args", leaves)
        out = apply_rule(self, *leaves)
        outputs = list(as_tuple(out))
        for at, values in self.python_outputs.items():
            first, *others = (flatten(value, "out")[1] for value in values)
            outputs[at] = values[0] if all(other == first for other in others) else values
        self.python_outputs = {}
        for at, position in self.dirty_outputs.items():
            outputs[at] = args[position].copy_(outputs[at])
        return tuple(outputs) if isinstance(out, tuple) else outputs[0]


def _leaf_for(tensor: Tensor, needs_gradient: bool) -> Tensor:
    leaf = detached(tensor.clone() if needs_gradient and tensor.is_inference() else tensor)
    return leaf.requires_grad_(needs_gradient)


def _takes_part(argument: object) -> bool:
    try:
        leaves = flatten(argument, "argument")[0]
    except RuleError:
        return False
    return isinstance(argument, Tensor) or any(
        functorch.level_of(t) != -1 or eager.is_tracked(t) for t in leaves
    )


class FunctionRun(ByReference):
    """One run of a Function's forward, which is the residual of its rule and gives both derivatives."""

    #: For each saved tensor that autograd holds: its position, whether it is the caller's, and if it requires grad.
    _handed: list[tuple[int, bool, bool]] = []

    def __init__(self, function: Any) -> None:
        self._function = function

    def forward(self, arguments: Sequence[Any]) -> Kept:
        """Run the Function on an application and its leaves; or in a graph, on the Function's own arguments."""
        application = arguments[0] if arguments and isinstance(arguments[0], Application) else None
        if application:
            slot, given = application.slot, list(arguments[1:])
        else:
            given = []
            slot = take(list(with_defaults(self._function, arguments)), "args", given)
        #: How many arguments the rule has in a graph.
        self._count = None if application else len(arguments)
        tracked = [is_inexact(tensor) and tensor.requires_grad for tensor in given]
        run = watcher.current()
        own = run.call.themselves if run and application else {}
        leaves = [
            t if number in own else _leaf_for(t, need) for number, (t, need) in enumerate(zip(given, tracked))
        ]
        #: By number, the leaves that are only copies, so that what is assigned to them stays here.
        self._copies = {number: weakref.ref(t) for number, t in enumerate(leaves) if number not in own}
        self._is_plain = bool(own)
        args = self._lend(slot, leaves, application, len(own) == len(leaves))
        numbers = {id(leaf): number for number, leaf in enumerate(leaves)}
        #: For each argument, the number of the leaf that it is.
        self._numbers = [numbers.get(id(arg)) for arg in args]
        self._tracked = tracked
        paths = enumerate(leaf_paths(slot.rest))
        self._nested = {
            number: path for number, path in paths if tracked[number] and number not in self._numbers
        }
        if self._nested and dynamo.dynamo_is_tracing() and dynamo.graph_may_break():
            # It may be an argument too, as a checkpoint's parameters are, which only a plain call can tell.
            raise Untraceable(*self._nested_gradient().args)
        ctx = Context([number is not None and tracked[number] for number in self._numbers])
        if run and self._is_plain:
            run.read.clear()
        out = self._settled(
            "forward", lambda: function_context.run_forward(self._function, ctx, args), leaves
        )
        if run and self._is_plain and not run.is_blind:
            # A callback, a module or a log may hold tensors that take no part, and whose graphs are gone.
            unread = [number for number in self._nested if id(leaves[number]) not in run.read]
            stored = [number for number in self._nested if id(leaves[number]) in run.call.definition.stored]
            run.call.unlinked = sorted({*unread, *stored})
            self._nested = {n: path for n, path in self._nested.items() if n not in run.call.unlinked}

        outputs = as_tuple(out)
        self._returns_tuple = isinstance(out, tuple)
        self._inputs = [meta_of(leaf) for leaf in given]
        self._outputs = [meta_of(value) if isinstance(value, Tensor) else None for value in outputs]
        self._constant_outputs = [at for at, value in enumerate(outputs) if not is_differentiable(value, ctx)]
        # Autograd is about to count a change to each dirty tensor, when it is given its history.
        ctx.to_save = tuple(
            t.detach().clone() if t is not None and any(aliases(t, d) for d in ctx.dirty_tensors) else t
            for t in ctx.to_save
        )
        reaches = [run.call.definition.reach(), *run.reaches()[1:]] if run else []
        others = [tensor for reach in reaches for tensor in reach.tensors]
        saved = self._hand_over(ctx, leaves, others) if own else ()
        self._versions = [(tensor, eager.version(tensor)) for tensor in ctx.to_save if tensor is not None]
        homes = run.call.definition.homes if run else frozenset[str]()
        self._context = ReusableContext(ctx, leaves, reaches, bool(own), homes)
        dirty = {at: value for at, value in enumerate(outputs) if among(value, ctx.dirty_tensors)}
        if application:
            application.dirty_outputs = {
                at: [a is value for a in args].index(True) for at, value in dirty.items()
            }
        elif dirty:
            raise self._works_in_place()
        kept = self._kept(outputs, args, application)
        kept.residuals.update({"saved": saved} if saved else {})
        return kept

    def _hand_over(self, ctx: Context, leaves: list[Tensor], others: list[Tensor]) -> tuple[Tensor, ...]:
        """Take the saved tensors off the `ctx`, for autograd to save. A checkpoint or a hook can then free them."""
        saved, left = [], list(ctx.to_save)
        self._handed = []
        for at, tensor in enumerate(ctx.to_save):
            if tensor is None:
                continue
            is_input = among(tensor, leaves)
            is_in_a_graph = tensor.grad_fn or (tensor.requires_grad and eager.view_base(tensor) is None)
            if not is_input and (is_in_a_graph or any(aliases(tensor, each) for each in others)):
                continue
            is_callers = any(aliases(tensor, each) for each in leaves)
            self._handed.append((at, is_callers, is_input and tensor.requires_grad))
            saved.append(tensor if is_input else tensor.detach())
            left[at] = None
        ctx.to_save = tuple(left)
        return tuple(saved)

    def _hand_back(self, ctx: Context, saved: Sequence[Tensor]) -> None:
        tensors = list(ctx.to_save)
        for (at, is_callers, needs_grad), tensor in zip(self._handed, saved):
            tensor = tensor if is_callers else tensor.clone()  # Backward may use it up, and then run again.
            with unobserved():  # A watcher would answer for the caller's tensor.
                is_stand_in = needs_grad and not tensor.requires_grad
            tensors[at] = detached(tensor).requires_grad_() if is_stand_in else tensor
        ctx.to_save = tuple(tensors)

    def _lend(
        self, slot: Slot, leaves: list[Tensor], application: Application | None, are_own: bool
    ) -> list[Any]:
        """The Function's arguments. Its `ctx` may hold those that are copies, and write to them in backward."""
        holders = application.holders if application else {}
        whole = [holders.get(at) for at in range(len(slot.rest.root.keys))]
        self._structures = StructureArguments({"args": lambda: whole} if application else {})
        args = list(self._structures.lend(slot, leaves))
        #: In a graph, the parts of the arguments by their paths. They are copies, even those with no tensor.
        self._parts = {} if application else parts_by_path(slot.rest.root, args)
        given = application.given if application else {}
        given = {**given, **holders} if are_own else given
        self._has_copies = not (application and are_own) and any(
            isinstance(part, Branch) for part in slot.rest.root.children
        )
        if not self._has_copies:
            self._structures = StructureArguments({})
        return [given.get(at, arg) for at, arg in enumerate(args)]

    def _settled(self, method: str, work: Callable[[], Any], tensors: Sequence[Tensor]) -> Any:
        """Run a method that can reach these arguments. Its writes reach the caller, or are refused."""
        in_graph = self._count is not None and not tracing()
        lent = [(t, eager.version(t), Checksum.can_cover(t) and Checksum(t)) for t in tensors if in_graph]
        if self._has_copies:
            self._structures.start(frozenset())
            self._structures.catch_up([place for place, _ in self._structures.reach.contents])
            self._structures.start(frozenset())
        copies = [
            (each, each.detach()) for reference in self._copies.values() if (each := reference()) is not None
        ]
        is_compiled = in_graph and (run := watcher.current()) is not None and run.call.traced
        attributes = Reach((), frozenset(), map(vars, (*tensors, *dict(copies)))) if is_compiled else None
        result = work()
        if attributes and attributes.changes():
            raise self._lost_write("__dict__", "it has only a copy of that tensor here")
        if not tracing() and not all(aliases(each, before) or not before.numel() for each, before in copies):
            raise self._lost_write("data", "it has only a copy of that tensor here")
        if self._has_copies:
            writes = self._structures.settle(self._lost_write, lambda old, now: False, lambda tensor: False)
            self._structures.note_derivatives_writes(writes)
            for path, part in self._parts.items() if in_graph and writes else ():
                if any(change.place.owner is part for change in writes):
                    raise self._lost_write(f"args{path}", "it has only a copy of that here")
        for at, (tensor, version, checksum) in enumerate(lent):
            if eager.version(tensor) != version:
                raise self._works_in_place()
            if checksum:
                refuse_if_any(f"write by {method} to {at}", checksum.differences(), self._works_in_place, [])
        return result

    def _works_in_place(self) -> RuleError:
        return RuleError(
            f"{self._function.__name__} works in place, so it cannot be compiled or exported.\n"
            "Leave the call uncompiled."
        )

    def _lost_write(self, path: str, why: str) -> RuleError:
        return RuleError(
            f"{self._function.__name__} assigns to `{path}`, but {why}, so the write would be lost.\n"
            "Leave the call uncompiled, and outside any transform."
        )

    def _kept(self, outputs: Sequence[Any], args: Sequence[Any], application: Application | None) -> Kept:
        constants: list[int] = []
        values, count = [], 0
        for at, value in enumerate(outputs):
            tensors, layout = flatten(value, "out", ties=False)
            constants += range(count, count + len(tensors)) if at in self._constant_outputs else ()
            count += len(tensors)
            # An input is copied, so that changing the output in place does not change what was saved.
            own = [t.detach().clone() if among(t, args) else t for t in tensors]
            own = [t.detach() if t.requires_grad else t for t in own]
            if application and not tensors:
                application.python_outputs.setdefault(at, []).append(value)
            values.append(rebuild(layout, own) if tensors else None if application else value)
        kept = Kept(self._like_out(values), {"run": self})
        kept.constants = tuple(constants)
        return kept

    def vjp(self, grad: Any, saved: Sequence[Tensor]) -> tuple[Any, ...]:
        with torch.no_grad():
            found = self._pull(list(grad) if self._returns_tuple else [grad], saved=saved)
        if self._count is None:
            return 0, *found
        # A tensor that is passed twice has its whole gradient in the first place.
        numbers = self._numbers[: self._count]
        return tuple(0 if n is None or n in numbers[:at] else found[n] for at, n in enumerate(numbers))

    def jvp(self, tangents: Sequence[Any], saved: Sequence[Tensor]) -> Any:
        by_leaf: list[Any] = list(tangents[1:])
        if self._count is not None:
            by_leaf = [None] * len(self._inputs)
            for number, tangent in zip(self._numbers, tangents):
                if number is not None:
                    by_leaf[number] = tangent
        is_written = function_context.overrides(self._function, "jvp")
        found = self._written_jvp(by_leaf) if is_written else self._derived_jvp(by_leaf, saved)
        return self._like_out([0 if tangent is None else tangent for tangent in found])

    def _like_out(self, values: list[Any]) -> Any:
        return tuple(values) if self._returns_tuple else values[0]

    def _written_jvp(self, tangents: Seeds) -> Seeds:
        self._refuse_what_a_derivative_would_miss()
        ctx = self._context.fresh()
        ctx.to_save = ctx.saved_for_forward
        by_argument = [None if number is None else tangents[number] for number in self._numbers]
        metas = [None if number is None else self._inputs[number] for number in self._numbers]
        seeds = [seed_for(ctx, tangent, meta) for tangent, meta in zip(by_argument, metas)]
        with torch.no_grad():
            return as_tuple(
                self._settled("jvp", lambda: self._function.jvp(ctx, *seeds), self._context.arguments)
            )

    def _derived_jvp(self, tangents: Seeds, saved: Sequence[Tensor]) -> Seeds:
        varying = [None if at in self._constant_outputs else meta for at, meta in enumerate(self._outputs)]
        wanted = [tangent if need else None for tangent, need in zip(tangents, self._tracked)]
        pull = functools.partial(self._pull, is_probe=True, saved=saved)
        run = watcher.current()
        # `backward` sees only made-up values here, which must not stay in a warm start or a running scale.
        with taken_back(run, ()) if run and not tracing() else contextlib.nullcontext():
            found = transposed_backward(self._function.__name__, pull, self._inputs, varying, wanted)
        if run and (run.communicates or run.call.outcome.communicates):
            raise not_transposed(run.call, run.call.definition.derivatives[0])
        return found

    def _pull(self, cotangents: Sequence[Any], is_probe: bool = False, saved: Sequence[Tensor] = ()) -> Seeds:
        """The gradient of each leaf."""
        self._refuse_what_a_derivative_would_miss()
        ctx = self._context.fresh(is_probe)
        self._hand_back(ctx, saved)
        seeds = [
            seed_for(ctx, None if at in self._constant_outputs else cotangent, meta)
            for at, (cotangent, meta) in enumerate(zip(cotangents, self._outputs))
        ]
        remembers = (
            self._context.remembering(ctx) if self._is_plain and not is_probe else contextlib.nullcontext()
        )
        is_last = self._is_plain and not (is_probe or eager.graph_is_retained())
        notes = contextlib.nullcontext() if is_last else self._context.noting_use()
        with self._context.keeping_graphs(), remembers, notes:
            backward = functools.partial(run_backward, self._function, ctx, seeds)
            # As under autograd, only `custom_bwd` gives it forward's autocast.
            gradients = self._settled("backward", autocast.under((), backward), self._context.arguments)
            # One may be a tensor that will be put back.
            gradients = [
                g.clone() if isinstance(g, Tensor) and self._context.owns(g) else g for g in gradients
            ]
        self._refuse_lost_gradients()
        totals: dict[int, Tensor] = {}
        for number, gradient in zip(self._numbers, gradients):
            gradient = self._with_accumulated(number, gradient)
            if number is not None and gradient is not None and self._tracked[number]:
                like = self._inputs[number]
                share = cast_like(
                    gradient if gradient.shape == like.shape else gradient.sum_to_size(like.shape), like
                )
                totals[number] = totals[number] + share if number in totals else share
        return [totals.get(number) for number in range(len(self._inputs))]

    def _with_accumulated(self, number: int | None, returned: Any) -> Any:
        """What backward returned for a leaf; with what else it put into the `.grad` of a copy."""
        leaf = self._copies[number]() if number in self._copies else None
        for copy in () if leaf is None else self._context.standing_for(leaf):
            filled, copy.grad = copy.grad, None
            if filled is not None and (returned is None or not aliases(filled, returned)):
                returned = filled if returned is None else returned.sum_to_size(filled.shape) + filled
        return returned

    def _refuse_lost_gradients(self) -> None:
        """Raise if backward has filled the `.grad` of a copy that is no variable of its own, nor of the caller's."""
        for leaf in (reference() for reference in self._copies.values()):
            for each in () if leaf is None or leaf.requires_grad else self._context.standing_for(leaf):
                if not each.requires_grad and each.grad is not None:
                    raise self._lost_write("grad", "it has only a copy of that tensor here")

    def _refuse_what_a_derivative_would_miss(self) -> None:
        name = self._function.__name__
        if any(eager.version(tensor) != version for tensor, version in self._versions):
            raise RuleError(
                f"A tensor that {name}.forward saved for backward was changed in place.\n"
                "Change a clone of it instead."
            )
        if self._nested:
            raise self._nested_gradient()

    def _nested_gradient(self) -> RuleError:
        return RuleError(
            f"`{self._nested[min(self._nested)]}` needs a gradient, but {self._function.__name__} gives none to a "
            "tensor inside an argument.\nFreeze it, or pass it as an argument of its own too, in a call that is not "
            "in a graph."
        )


def transposed_backward(
    name: str,
    backward: Callable[[Seeds], Seeds],
    inputs: Sequence[Meta],
    outputs: Sequence[Meta | None],
    tangents: Seeds,
) -> Seeds:
    """The tangent of each output, from the transpose of `backward`. In `outputs`, a constant is `None`."""

    def refusal(why: str) -> RuleError:
        return RuleError(
            f"{name}.backward must be linear in its gradients for forward mode to be "
            f"derived from it, but {why}.\nGive the Function a `jvp`, or keep it out of forward mode."
        )

    def dense(values: Seeds) -> list[Tensor]:
        return [meta.zeros() if value is None else value for value, meta in zip(values, inputs)]

    def pull(cotangents: Seeds) -> Seeds:
        return dense(backward(cotangents))

    if not (transpose.real_size(outputs) and transpose.real_size(inputs)):
        return [meta and meta.zeros() for meta in outputs]
    try:
        found, _ = transpose.transpose(lambda seeds, level: pull(seeds), pull, outputs, tangents, refusal)
        return transpose.probed(pull, outputs, tangents, found, refusal)
    except (RuleError, RuntimeError, TypeError) as error:  # Autograd cannot follow it, as through NumPy.
        if transpose.real_size(outputs) * transpose.real_size(inputs) > transpose.MATRIX_LIMIT:
            raise refusal(f"that cannot be shown for inputs this large ({error})") from error
    with torch.no_grad():
        matrix = transpose.matrix_of(pull, outputs, transpose.matrix_meta(outputs, inputs).dtype, refusal)
    return transpose.times(matrix, tangents, inputs, outputs)
