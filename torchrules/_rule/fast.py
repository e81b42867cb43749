"""The commonest call, written out for one rule: plain tensors in, one out, in reverse mode.

It decides nothing by itself. It runs a method as the general path would, closed or watched, tests that the result
is the usual one, and leaves anything else to that path. Loops over the tensors would double its cost.
"""

import functools
import inspect
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchrules import _events
from torchrules._errors import RuleError
from torchrules._rule import autocast, forward, generated
from torchrules._rule.call import Call, holds_plain_data, take_arguments
from torchrules._rule.derivative import MOST_FORMS, form_of
from torchrules._rule.markers import Kept
from torchrules._rule.primitives.ambient import Ambient
from torchrules._rule.primitives.announce import announced_in_passing
from torchrules._rule.primitives.dispatch import adopt
from torchrules._rule.primitives.nodes import make_attach, pulled_back
from torchrules._rule.primitives.primitive import spread
from torchrules._rule.projection import for_each_input, is_broadcast
from torchrules._rule.reading.definition import Definition
from torchrules._rule.reading.failures import explain_failure
from torchrules._rule.reading.needs import Needs
from torchrules._rule.reading.proof import Proof, is_container_type
from torchrules._rule.reading.slots import CONSTANT_TYPES, Meta, Slot, meta_of
from torchrules._rule.record import ONE_TENSOR, Outcome
from torchrules._rule.watching.forward import ForwardWatcher
from torchrules._rule.watching.run import Run
from torchrules._rule.watching.stand_ins import SEED
from torchrules._rule.watching.watcher import Watcher
from torchrules._rule.written import Written, vjp_from_partials
from torchrules._structures.dtypes import is_inexact
from torchrules._structures.matching import ReadingGradient
from torchrules._torch import compiler, eager, functorch
from torchrules._torch.frames import traced_whole_or_not_at_all
from torchrules._torch.op_mode import pop_mode, push_mode
from torchrules._torch.replays import active_modes
from torchrules._torch.saved_hooks import hide_hooks, is_checkpointing

_TENSORS = frozenset({Tensor, torch.nn.Parameter})
#: The most tensors in the containers of a call that code is written for.
_MOST_TENSORS = 16
_REAL = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
_stop = operator.attrgetter("stop")
_meta = operator.attrgetter("shape", "dtype", "device")

_APPLY = """\
def apply({arguments}):
    if (
        innermost() is not None or {in_dual_level} or dispatch_modes() or jit_tracing()
        or (function_mode_active() and is_surrounded())
        or {has_unusual_tensor}
    ):
        return general({arguments})
    {prove_forward}
    if state := autocast_active():
        if not (is_closed and form.call.has_known_precision([{tensors}])):
            return general({arguments})
        state = autocast.state()
    recording = grad_enabled()
    try:
        before = (recording or not inference_enabled()) and ({versions})
    except RuntimeError:  # An inference tensor, outside its mode.
        return general({arguments})
    if events.observers and not announced("forward"):
        return general({arguments})
    {detach_constants}
    if tracked := recording and ({any_requires_grad}):
        done = attach((is_closed, recording, before, state, {given_constants}), {tensors})
    else:
        set_grad_enabled(False)
        try:
            done = run_forward(None, (is_closed, recording, before, state, {given_constants}), {tensors})
        finally:
            set_grad_enabled(recording)
    if type(done) is Unusual:
        return form.finish_forward(done, [{tensors}], ({constants}), recording, tracked, state)
    return done{first}


def run_forward(ctx, call, {tensors}):
    is_closed, recording, before, state, {given_constants} = call
    try:
        if is_closed:
            run, returned = None, (autocast.under(state, forward) if state else forward)({forward_arguments})
        elif {are_own_stand_ins} and (reach := definition.last_reach) and not reach.is_notable:
            run = forward_watchers[recording + (ctx is not None)]()
            run.reach, run.derived = reach, {{{ids}}}
            run.tensors = run.given = {tensors}
            push_mode(run)
            try:
                returned = forward({forward_arguments})
            finally:
                pop_mode()
                run.undo and run.leave()
        else:
            run = ForwardWatcher(calls[recording + (ctx is not None)], forward_method, ({tensors}), places)
            {given} = run.given
            returned = run.call_method(forward, ({given_inputs}), {options})
    except RuntimeError as error:
        explain_failure(forward_method, error)
        raise
    if before and before != (after := ({versions})):
        raise Run(form.call_with({constants}), forward_method, (), places).first_changed(before, after)
    {results} = {unpack_results}
    {read_metas}
    if {is_unusual} or (run and ({has_done_more})):
        return Unusual(run, returned)
    {detach_residuals}
    if ctx is not None:
        ctx.facts = {metas}, ({constants}), state and autocast.state_for(state, [{tensors}{results}]), {result_metas}
        ctx.materialize_grads = False  # A zero cotangent times a NaN partial would be NaN.
        ctx.to_save = ({saved})
    return {results}


def record(ctx, done, {tensors}):
    ({results}), ctx.facts = done
    ctx.materialize_grads = False
    ctx.to_save = ({saved})
    return {results}


def backward(ctx, grad, {of_residuals}):
    saved = ctx.saved_tensors
    if (
        {is_unserved} or grad is None or grad_enabled()
        or innermost() is not None or {in_dual_level} or (events.observers and not announced("vjp"))
    ):
        return form.fall_back(ctx, saved, (grad, {of_residuals}))
    {meta_names}({constants}), state, _ = ctx.facts
    ({saved}) = saved
    {needs}
{differentiate}"""
_RUN_WRITTEN = """\
    function = autocast.under(state or (), derivative) if state or autocast_active() else derivative
    before = {saved_versions}
    {prove_derivative}
    try:
        if is_closed:
            run, found = None, function({asked})
        elif {saved_are_own_stand_ins} and not (reach := definition.last_reach or current_reach()).is_notable:
            run = derivative_watcher()
            run.reach = reach
            run.tensors = run.given = grad, {saved}
            push_mode(run)
            try:
                found = function({asked})
            finally:
                pop_mode()
                run.undo and run.leave()
        else:
            run = Watcher(form.call, derivative_method, (grad, *saved), saved_places)
            {given_saved} = run.given
            found = run.call_method(function, ({given_asked}), {given_options})
    except RuntimeError as error:
        explain_failure(derivative_method, error)
        raise
    if before != (after := ({saved_versions})):
        run = Run(form.call_with({constants}), derivative_method, (), saved_places[-len(after) :])
        raise run.first_changed(before, after)
    if {has_one_for_each}:
        {each_found} = {read_found}
        {wanted}
        if {all_fit} and not (run and {is_eventful}):
            return None, {gradients}
    return form.finish_backward(ctx, saved, grad, run, found)
"""
_RUN_TRANSPOSED = """\
    {detach_saved}
    return form.transpose(ctx, saved, grad, lambda tangent: derivative(tangent, {asked}))
"""
#: `Method.proof`, without the cost of two calls while its facts are the very same.
_PROVE = """try:
        is_closed, facts = {0}.verdict
        for look_up, key, value in facts:
            if look_up(key) is not value:
                raise LookupError
    except (AttributeError, LookupError, ValueError):
        is_closed = {0}.proof().is_closed"""
#: For one input: whether what the derivative returned fits it as it is, and then its gradient.
_VJP = "type({0}_found) is Tensor and meta({0}_found) == ({0}_shape, {0}_dtype, {0}_device)", "{0}_found"
# Autograd sums the product over broadcast dimensions, and casts it.
_PARTIAL = (
    "({0}_found.shape == {shape} and not {0}_found.is_complex() if type({0}_found) is Tensor"
    " else type({0}_found) in (int, float) and {0}_found != 0)",
    "(grad * {0}_found if type({0}_found) is Tensor or {0}_found != 1 else grad)",
)


class _Unusual:
    """What `forward` returned, where the general path must look at it."""

    def __init__(self, run: Run | None, returned: Any) -> None:
        self.run, self.returned = run, returned


_NAMES = {
    "Unusual": _Unusual,
    **{name: getattr(eager, name) for name in ("autocast_active", "function_mode_active")},
    **{
        name: getattr(eager, name)
        for name in ("has_storage", "jit_tracing", "set_grad_enabled", "shares_storage")
    },
    "ForwardWatcher": ForwardWatcher,
    "REAL": _REAL,
    "Run": Run,
    "Tensor": Tensor,
    "Watcher": Watcher,
    "autocast": autocast,
    "dispatch_modes": compiler.dispatch_modes,
    "events": _events,
    "forward_ad": torch.autograd.forward_ad,
    "grad_enabled": torch.is_grad_enabled,
    "inference_enabled": torch.is_inference_mode_enabled,
    "innermost": functorch.innermost,
    "is_broadcast": functools.lru_cache(maxsize=256)(is_broadcast),
    "is_surrounded": lambda: (
        compiler.tracing() or any(isinstance(mode, (Watcher, Ambient)) for mode in active_modes())
    ),
    "meta": _meta,
    "meta_of": meta_of,
    "pop_mode": pop_mode,
    "push_mode": push_mode,
}


def fast_path(
    definition: Definition, attach: Callable[..., Any], general: Callable[..., Any], kinds: Sequence[type]
) -> Callable[..., Any] | None:
    """`apply` for arguments of these types, if it serves them."""
    if (
        definition.by_autograd
        or definition.is_converted
        or definition.takes_needs
        or definition.mutates
        or definition.consumes
        or definition.constant_outputs
    ):
        return None
    others = [kind for kind in kinds if kind not in _TENSORS and kind not in CONSTANT_TYPES]
    if others:
        is_served = all(is_container_type(kind) or kind is torch.Size for kind in others)
        return _with_containers(definition, attach, general) if is_served else None
    counts = [int(kind in _TENSORS) for kind in kinds]
    return _Form(definition, attach, counts).make_apply(general) if _is_served(definition, counts) else None


def _is_served(definition: Definition, counts: Sequence[int]) -> bool:
    """Whether arguments that hold these numbers of tensors have one to differentiate, and none in an option."""
    pairs = zip(definition.inputs, counts)
    is_varied = any(count and name not in definition.nondifferentiable for name, count in pairs)
    return is_varied and not any(counts[len(definition.inputs) :]) and sum(counts) <= _MOST_TENSORS


def _with_containers(
    definition: Definition, attach: Callable[..., Any], general: Callable[..., Any]
) -> Callable[..., Any]:
    """`apply` for a closed rule's containers and records, which are taken apart as on the general path."""
    blank, methods = Call(definition, attach, ()).but(has_plain_arguments=False), definition.methods.values()

    @functools.cache
    def apply_for(*stops: int) -> Callable[..., Any] | None:
        counts = list(map(operator.sub, stops, (0, *stops)))
        if not _is_served(definition, counts) or any(name[0] == "_" for name in definition.residuals):
            return None
        return _Form(definition, attach, counts, has_containers=True).make_apply(lambda *_: NotImplemented)

    @traced_whole_or_not_at_all
    def apply(*values: Any) -> Any:
        is_usual = functorch.innermost() is None and not is_checkpointing()
        if is_usual and all(map(blank.is_closed, methods)):
            try:
                slots, tensors = take_arguments(definition, values)
            except RuleError:
                return general(*values)
            if _TENSORS.issuperset(map(type, tensors)) and all(map(holds_plain_data, slots)):
                flat = apply_for(*map(_stop, slots)) if len(tensors) <= _MOST_TENSORS else None
                if flat and (out := flat(values, slots, *tensors)) is not NotImplemented:
                    return out
        return general(*values)

    return apply


def _each(names: Iterable[str], form: str = "{0}_arg", between: str = ", ", **fields: str) -> str:
    """The argument or residual `x` is `x_arg` in the source, which cannot clash with that code's own names."""
    parts = [form.format(name, **fields) for name in names]
    return "".join(part + between for part in parts) if between == ", " else between.join(parts)


def _are_own_stand_ins(variables: Sequence[str]) -> str:
    """Whether `stand_ins` would give a method these very tensors."""
    tests = [f"({name}.is_leaf or not {name}.requires_grad)" for name in variables]
    tests += [f"{a} is not {b}" for a, b in itertools.combinations(variables, 2)]
    return " and ".join(tests) or "True"


class _Form:
    """All that follows from how many tensors each argument holds, and its source's ways into the general path."""

    def __init__(
        self,
        definition: Definition,
        attach: Callable[..., Any],
        counts: Sequence[int],
        has_containers: bool = False,
    ) -> None:
        self.definition, self.has_containers = definition, has_containers
        owners = [name for name, count in zip(definition.arguments, counts) for _ in range(count)]
        # With containers, the source knows the tensors by their numbers, and all the rest as their slots.
        self.tensors = [f"_{at}" for at in range(len(owners))] if has_containers else owners
        self.constants = (
            ["_slots"] if has_containers else [n for n in definition.arguments if n not in owners]
        )
        self.varied = [
            n for n, owner in zip(self.tensors, owners) if owner not in definition.nondifferentiable
        ]
        method = definition.derivatives[0]
        is_served = not (method.opaque or (has_containers and method.name == "jvp"))
        self.derivative = method if is_served else None
        #: For each form of call in which `jvp` is proved linear: that proof, its tangent, and the zeros in that.
        self._transposable: dict[Any, tuple[Proof, Any, tuple[Tensor, ...]]] = {}
        stops = list(itertools.accumulate(counts))
        slots = [Slot("tensor" if n else "constant", stop - n, stop) for n, stop in zip(counts, stops)]
        residuals = tuple(
            (name, Slot("tensor", at, at + 1)) for at, name in enumerate(definition.residuals, 1)
        )
        #: The call, apart from its constants and shapes.
        self.call = Call(definition, attach, slots).but(has_plain_arguments=not has_containers)
        blank: Any = [None]
        outcome = Outcome(ONE_TENSOR.out, residuals) if residuals else ONE_TENSOR
        self.call.describe(blank * len(self.tensors), blank * (1 + len(residuals)), outcome)

    def make_apply(self, general: Callable[..., Any]) -> Callable[..., Any]:
        definition, derivative = self.definition, self.derivative
        states = ((False, False), (True, False), (True, True))
        calls = [self.call.but(grad_enabled=enabled, differentiated=tracked) for enabled, tracked in states]
        places, saved_places = range(len(self.tensors)), [SEED, *self.call.kept]
        namespace = {
            **_NAMES,
            "announced": functools.partial(announced_in_passing, definition.rule),
            "calls": calls,
            "current_reach": definition.reach,
            "definition": definition,
            "derivative_watcher": Watcher.preset(self.call, derivative, saved_places),
            "forward_watchers": [ForwardWatcher.preset(call, definition.forward, places) for call in calls],
            "derivative": derivative and derivative.function,
            "derivative_method": derivative,
            "explain_failure": functools.partial(explain_failure, definition),
            "form": self,
            "forward": definition.forward.function,
            "forward_method": definition.forward,
            "general": general,
            "needs_of": functools.cache(self._needs),
            "places": places,
            "saved_places": saved_places,
        }
        parts = {**self._forward_source(), **self._backward_source()}
        differentiate = _RUN_TRANSPOSED if derivative and derivative.name == "jvp" else _RUN_WRITTEN
        source = _APPLY.format(**parts, differentiate=differentiate.format(**parts))
        apply = generated.execute(f"{definition.name}.apply", source, namespace)
        backward = traced_whole_or_not_at_all(namespace["backward"])
        namespace["attach"], self.attach = (
            make_attach(
                definition.name,
                definition.rule,
                forward=traced_whole_or_not_at_all(namespace[name]),
                backward=backward,
            )
            for name in ("run_forward", "record")
        )
        return traced_whole_or_not_at_all(apply)  # type: ignore[no-any-return]

    def _forward_source(self) -> dict[str, str]:
        definition, tensors, varied, residuals = (
            self.definition,
            self.tensors,
            self.varied,
            self.definition.residuals,
        )
        results = ["out", *(f"{name}_arg" for name in residuals)]
        unusual = ["type(out) is not Tensor", eager.IS_VIEW.format("out")]
        unusual += [_each(tensors, "shares_storage(out, {0}_arg)", " or ")]
        unusual += [f"type({name}_arg) is not Tensor" for name in residuals]
        unusual += [_each(tensors, f"shares_storage({name}_arg, {{0}}_arg)", " or ") for name in residuals]
        if definition.partials:
            shapes = _each(varied, "{0}_shape")
            unusual += [_each(varied, "{0}_dtype not in REAL", " or "), "out.dtype not in REAL"]
            unusual += [
                f"not is_broadcast(out.shape, ({shapes}))" if varied[1:] else f"out.shape != {shapes[:-2]}"
            ]
        meta = " or {0}_arg.is_meta" * definition.forward.opaque
        constant = [name for name in tensors if name not in varied]
        # A tensor that is saved can be asked for its device later, and only the general path will.
        devices_later = [
            name for at, name in enumerate(tensors) if definition.partials and at in self.call.kept
        ]
        return {
            "arguments": _each(
                ["_values", "_slots", *tensors] if self.has_containers else definition.arguments
            ),
            "in_dual_level": eager.IN_DUAL_LEVEL,
            "tensors": _each(tensors),
            "ids": _each(tensors, "id({0}_arg)"),
            "are_own_stand_ins": _are_own_stand_ins([f"{n}_arg" for n in tensors])
            + " and False" * definition.forward.opaque,
            "constants": _each(self.constants),
            "given_constants": _each(self.constants + ["_values"] * self.has_containers),
            "has_unusual_tensor": _each(
                tensors,
                "not has_storage({0}_arg) or ({0}_arg.__dict__ and form.may_read({0}_arg))" + meta,
                " or ",
            ),
            "prove_forward": f"is_closed = {self.has_containers}"
            if definition.forward.opaque or self.has_containers
            else _PROVE.format("forward_method"),
            "versions": _each(tensors, eager.VERSION.format("{0}_arg")),
            "detach_constants": _each(
                constant, "{0}_arg = {0}_arg.detach() if {0}_arg.requires_grad else {0}_arg", "; "
            ),
            "any_requires_grad": _each(varied, "{0}_arg.requires_grad", " or "),
            "forward_arguments": self._arguments(definition.forward.parameters, "_values_arg[{}]"),
            "given": _each(tensors, "{0}_given"),
            "given_inputs": "".join(
                f"{n}_given, " if n in tensors else f"{n}_arg, " for n in definition.inputs
            ),
            "options": "{" + _each(definition.options, "{0!r}: {0}_arg") + "}",
            "results": ", ".join(results),
            "unpack_results": "form.unpacked(returned)" if residuals else "returned",
            "read_metas": _each(tensors, "{0}_shape, {0}_dtype = {0}_arg.shape, {0}_arg.dtype", "; "),
            "metas": ", ".join(
                f"{n}_shape, {n}_dtype, {'None' if n in devices_later else f'{n}_arg.device'}"
                for n in tensors
            ),
            "is_unusual": " or ".join(unusual),
            "result_metas": f"(meta_of(out), {_each(residuals, 'meta_of({0}_arg)')})"
            if residuals
            else "None",
            "detach_residuals": _each(residuals, "{0}_arg = {0}_arg.detach()", "; "),
            "has_done_more": " or ".join(
                [
                    "run.is_eventful or not run.reach.holds() or out.requires_grad",
                    *(f"id({name}) not in run.derived or {name}.__dict__" for name in results),
                    _each(tensors, "{0}_arg.__dict__", " or "),
                ]
            ),
            "first": "[0]" * bool(residuals),
        }

    def _backward_source(self) -> dict[str, str]:
        definition, method, inputs = self.definition, self.derivative, self.definition.inputs
        saved = [[*self.tensors, "out", *definition.residuals][at] for at in self.call.kept]
        is_vjp = method is not None and method.name == "vjp"
        asks = method.asks if method else ()
        fits, gradient = _VJP if is_vjp else _PARTIAL
        shape = "grad.shape" if self.varied[1:] else f"{self.varied[0]}_shape"
        at_hand = "".join(f"{name}_arg, " if name in saved else "None, " for name in self.tensors)
        is_alone = len(inputs) == 1 and not self.has_containers
        unserved = [f"{name}_cotangent is not None" for name in definition.residuals]
        unserved += ["not form.call.is_closed(derivative_method)"] * self.has_containers
        positional = ["grad"] * is_vjp + [p.name for p in asks if p.kind is not p.KEYWORD_ONLY]
        keywords = [p.name for p in asks if p.kind is p.KEYWORD_ONLY]

        def variables(names: Iterable[str], given: Sequence[str] = ()) -> str:
            plain = {"grad": "grad", "out": "out"}
            return "".join(f"{n}_given, " if n in given else f"{plain.get(n, n + '_arg')}, " for n in names)

        return {
            "saved": variables(saved),
            "prove_derivative": "is_closed = True"
            if self.has_containers
            else _PROVE.format("derivative_method"),
            "detach_saved": "; ".join(f"{n} = {n}.detach()" for n in variables(saved).split(", ")[:-1]),
            "meta_names": _each(self.tensors, "{0}_shape, {0}_dtype, {0}_device"),
            "of_residuals": _each(definition.residuals, "{0}_cotangent"),
            "is_unserved": (" or ".join(unserved) or "False") if method else "True",
            "needs": "needs_arg = needs_of(ctx.needs_input_grad)" * any(p.name == "needs" for p in asks),
            "saved_versions": _each(variables(["grad"] * is_vjp + saved).split(", ")[:-1], eager.VERSION)
            or "()",
            "asked": "grad, " * is_vjp + self._arguments(asks, f"_slots_arg[{{}}].build(({at_hand}))"),
            "given_saved": _each(["grad", *saved], "{0}_given"),
            "given_asked": variables(positional, ["grad", *saved]),
            "given_options": "{" + "".join(f"{n!r}: {variables([n], saved)}" for n in keywords) + "}",
            "read_found": "form.read(_slots_arg, found, ctx)" if self.has_containers else "found",
            "has_one_for_each": "True"
            if is_alone or self.has_containers
            else f"type(found) is tuple and len(found) == {len(inputs)}",
            "each_found": _each(self.tensors if self.has_containers else inputs, "{0}_found")[
                : -2 if is_alone else None
            ],
            "wanted": "" if is_alone else f"_, {_each(self.tensors, '{0}_wanted')} = ctx.needs_input_grad",
            "all_fit": _each(
                self.varied, fits if is_alone else f"(not {{0}}_wanted or {fits})", " and ", shape=shape
            ),
            "is_eventful": f"not run.is_routine(({_each(self.varied, '{0}_found')}))"
            if is_vjp
            else "run.is_eventful",
            "saved_are_own_stand_ins": _are_own_stand_ins(variables(saved).split(", ")[:-1]),
            "gradients": "".join(
                "None, "
                if name not in self.varied
                else _each([name], gradient + " if {0}_wanted else None" * (not is_alone))
                for name in self.tensors
            ),
        }

    def _arguments(self, parameters: Sequence[inspect.Parameter], container: str) -> str:
        """The source that passes a method these parameters. `container` gives an argument by its position."""
        names, source = self.definition.arguments, ""
        for p in parameters:
            value = "out" if p.name == "out" else f"{p.name}_arg"
            if self.has_containers and p.name in names:
                value = container.format(names.index(p.name))
            marks: dict[int, str] = {p.VAR_POSITIONAL: "*", p.KEYWORD_ONLY: f"{p.name}=", p.VAR_KEYWORD: "**"}
            source += f"{marks.get(p.kind, '')}{value}, "
        return source

    def read(self, slots: Sequence[Slot], returned: Any, ctx: Any) -> list[Any]:
        """What a derivative returned for containers, as one value for each tensor."""
        assert self.derivative
        with ReadingGradient():
            return for_each_input(
                self.call.but(slots=slots), self.derivative, returned, ctx.needs_input_grad[1:]
            )

    def transpose(self, ctx: Any, saved: Sequence[Tensor], grad: Tensor, jvp: Callable[[Any], Any]) -> Any:
        """What backward returns. Autograd alone transposes a `jvp` that the general path has proved linear."""
        assert self.derivative
        needs, proof = ctx.needs_input_grad[1:], self.derivative.proof()
        form = ctx.facts, needs, _meta(grad)
        is_usual = not (
            eager.autocast_active() or compiler.dispatch_modes() or torch.is_inference_mode_enabled()
        )
        if is_usual and self._transposable.get(form, (None,))[0] is not proof:
            self._note_if_linear(form, self._call_at(ctx, saved, grad), needs)
        known, tangent, variables = self._transposable.get(form, (None, None, ()))
        if is_usual and known is proof:
            were_hidden = hide_hooks(True)
            eager.set_grad_enabled(True)
            try:
                value = jvp(tangent)
            finally:
                eager.set_grad_enabled(False)
                hide_hooks(were_hidden)
            if type(value) is Tensor and value.requires_grad and _meta(value) == form[2]:
                found = eager.gradients_of(value, grad, variables)
                if not any(each is None for each in found):
                    return None, *spread(found, needs)
        call = self._call_at(ctx, saved, grad).but(quiet=True)  # This run is announced already.
        return pulled_back(call, saved, (grad, *[None] * len(self.definition.residuals)), needs)

    def _note_if_linear(self, form: Any, call: Call, needs: Sequence[bool]) -> None:
        method = self.definition.derivatives[0]
        linearity = method.proof().linearity.get(form_of(call, method, needs))
        if linearity is None or linearity.has_offset or linearity.needs_probe or call.autocast:
            return
        if len(self._transposable) > MOST_FORMS:
            self._transposable.clear()
        zeros = [
            meta.broadcast_zeros().requires_grad_(need)
            if need or (self.definition.materializes and is_inexact(meta))
            else None
            for meta, need in zip(call.input_metas, needs)
        ]
        variables = tuple(zero for zero, need in zip(zeros, needs) if zero is not None and need)
        self._transposable[form] = method.proof(), call.tangent_from(zeros), variables

    def call_with(self, *constants: Any) -> Call:
        """The call with these constants, apart from its shapes."""
        if self.has_containers:
            return self.call.but(slots=constants[0])
        values = iter(constants)
        return self.call.but(
            slots=[s if s.kind == "tensor" else s._replace(rest=next(values)) for s in self.call.slots]
        )

    def may_read(self, tensor: Tensor) -> bool:
        """Whether a method may read one of the tensor's Python attributes."""
        call = self.call.but(attributes=frozenset(vars(tensor)))
        return not all(map(call.is_closed, self.definition.methods.values()))

    def unpacked(self, returned: Any) -> list[Any]:
        """The output and the residuals, if `forward` kept just those that are asked for; or else `None` for each."""
        names = self.definition.residuals
        if type(returned) is Kept and len(returned.residuals) == len(names):
            return [returned.out, *map(returned.residuals.get, names)]
        return [None] * (1 + len(names))

    def finish_forward(
        self,
        done: _Unusual,
        tensors: list[Tensor],
        constants: Sequence[Any],
        recording: bool,
        tracked: bool,
        state: Any,
    ) -> Any:
        run, returned = done.run, done.returned
        changes = {"grad_enabled": recording, "differentiated": tracked, "autocast": state or ()}
        call = self.call_with(*constants).but(**changes)
        run = run or Run(call, self.definition.forward, tensors, range(len(tensors)))
        run.call = call
        eager.set_grad_enabled(False)
        try:
            results, outcome = forward.examine(run, returned)
        finally:
            eager.set_grad_enabled(recording)
        results = call.conclude(tensors, results, outcome)
        is_real = not self.definition.partials or results[0].dtype in _REAL
        is_usual = is_real and outcome._replace(precision=autocast.Precision()) == self.call.outcome
        if not (tracked and is_usual) or outcome.precision.widens:
            return outcome.out.build(adopt(call, tensors, results, tracked))
        out, *residuals = adopt(call, tensors, results, False)
        metas = [part for meta in call.input_metas for part in meta[:3]]
        facts = *metas, constants, outcome.precision.autocast, tuple(call.result_metas)
        return (
            self.attach(((out, *residuals), facts), *tensors)[0]
            if residuals
            else self.attach((out, facts), *tensors)
        )

    def fall_back(self, ctx: Any, saved: Sequence[Tensor], cotangents: tuple[Any, ...]) -> tuple[Any, ...]:
        if all(cotangent is None for cotangent in cotangents):
            return (None,) * len(ctx.needs_input_grad)
        return pulled_back(
            self._call_at(ctx, saved, cotangents[0]), saved, cotangents, ctx.needs_input_grad[1:]
        )

    def finish_backward(
        self, ctx: Any, saved: Sequence[Tensor], grad: Tensor, run: Run | None, found: Any
    ) -> Any:
        call, method = self._call_at(ctx, saved, grad), self.derivative
        assert method
        run = run or Run(call, method, (), ())
        run.call = call
        with ReadingGradient():
            values = Written(call, method, saved, ctx.needs_input_grad[1:]).read(run, found)
        return None, *(values if method.name == "vjp" else vjp_from_partials(call, values, grad))

    def _call_at(self, ctx: Any, saved: Sequence[Tensor], grad: Tensor) -> Call:
        *facts, constants, state, result_metas = ctx.facts
        devices = [device or saved[self.call.kept.index(at)].device for at, device in enumerate(facts[2::3])]
        return self.call_with(*constants).but(
            input_metas=list(map(Meta, facts[0::3], facts[1::3], devices)),
            result_metas=list(result_metas or [meta_of(grad)]),
            outcome=self.call.outcome._replace(precision=autocast.Precision(state or ())),
            autocast=state or (),
            differentiated=True,
        )

    def _needs(self, wanted: tuple[bool, ...]) -> Needs:
        return self.call.needs([index for index, need in enumerate(wanted[1:]) if need])
