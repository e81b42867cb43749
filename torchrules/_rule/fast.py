"""The commonest call, written out for one rule: plain tensors in, one out, in reverse mode.

It decides nothing by itself. It runs a method as the general path would, closed or watched, tests that the result
is the usual one, and leaves anything else to that path. Loops over the tensors would double its cost.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchrules import _events
from torchrules._errors import RuleError
from torchrules._rule import autocast, forward
from torchrules._rule.call import Call, holds_plain_data, take_arguments
from torchrules._rule.derivative import MOST_FORMS, form_of
from torchrules._rule.generated import Form, execute
from torchrules._rule.markers import Kept
from torchrules._rule.primitives import hooked
from torchrules._rule.primitives.active_override import ActiveOverride
from torchrules._rule.primitives.announce import announced_in_passing
from torchrules._rule.primitives.dispatch import adopt
from torchrules._rule.primitives.nodes import make_attach, pulled_back
from torchrules._rule.primitives.primitive import spread
from torchrules._rule.projection import for_each_input, is_broadcast
from torchrules._rule.reading.definition import Definition, Needs
from torchrules._rule.reading.failures import explain_failure
from torchrules._rule.reading.proof import Proof, is_container_type
from torchrules._rule.reading.slots import CONSTANT_TYPES, Meta, Slot, can_be_reused, meta_of, tensors_like
from torchrules._rule.watching.checkpoints import is_checkpointed
from torchrules._rule.watching.forward import ForwardWatcher
from torchrules._rule.watching.recomputation import other_first_values
from torchrules._rule.watching.run import MethodRun
from torchrules._rule.watching.stand_ins import SEED
from torchrules._rule.watching.watcher import Watcher
from torchrules._rule.watching.writes import derivatives_writes, has_derivatives_writes
from torchrules._rule.written import Written, vjp_from_partials, widened
from torchrules._structures.appearance import appearance_of
from torchrules._structures.dtypes import is_inexact
from torchrules._structures.matching import ReadingGradient
from torchrules._torch import compiler, eager, functorch
from torchrules._torch.frames import traced_whole_or_not_at_all
from torchrules._torch.op_mode import pop_mode, push_mode
from torchrules._torch.probes import REAL_DTYPES
from torchrules._torch.replays import active_modes
from torchrules._torch.saved_hooks import hide_hooks, top_hooks
from torchrules._words import word_set

_TENSORS = frozenset({Tensor, torch.nn.Parameter})
#: The most tensors in the containers of a call that code is written for.
_MOST_TENSORS = 16
_stop = operator.attrgetter("stop")
_meta = operator.attrgetter("shape", "dtype", "device")


class _Unusual:
    """What `forward` returned, where the general path must look at it."""

    def __init__(self, run: MethodRun | None, returned: Any) -> None:
        self.run, self.returned = run, returned


_NAMES = {
    "Unusual": _Unusual,
    **{name: getattr(eager, name) for name in word_set("autocast_active function_mode_active has_storage")},
    **{name: getattr(eager, name) for name in word_set("jit_tracing set_grad_enabled storage_id")},
    "derivatives_writes": derivatives_writes.owners,
    "has_derivatives_writes": has_derivatives_writes,
    "ForwardWatcher": ForwardWatcher,
    "REAL": REAL_DTYPES,
    "COMPLEX": frozenset({torch.complex32, torch.complex64, torch.complex128}),
    "MethodRun": MethodRun,
    "Tensor": Tensor,
    "Watcher": Watcher,
    "autocast": autocast,
    "dispatch_modes": compiler.dispatch_modes,
    "events": _events,
    "forward_ad": torch.autograd.forward_ad,
    "grad_enabled": torch.is_grad_enabled,
    "inference_enabled": torch.is_inference_mode_enabled,
    "is_transforming": functorch.is_transforming,
    "is_broadcast": functools.lru_cache(maxsize=256)(is_broadcast),
    "is_checkpointed": is_checkpointed,
    "other_first_values": other_first_values,
    "is_legacy_batched": functorch.is_legacy_batched,
    "is_surrounded": lambda: (
        compiler.tracing() or any(isinstance(mode, (Watcher, ActiveOverride)) for mode in active_modes())
    ),
    "top_hooks": top_hooks,
    "note_saved": hooked.note_saved,
    "with_own_weights": hooked.with_own_weights,
    "check_saved": hooked.check_saved,
    "recomputed_versions": hooked.versions,
    "meta_of": meta_of,
    "pop_mode": pop_mode,
    "push_mode": push_mode,
    "widened": widened,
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
        or definition.keeps_noise
        or definition.constant_outputs
    ):
        return None
    others = [kind for kind in kinds if kind not in _TENSORS and kind not in CONSTANT_TYPES]
    if others:
        is_served = all(is_container_type(kind) or kind is torch.Size for kind in others)
        return _with_containers(definition, attach, general) if is_served else None
    counts = [int(kind in _TENSORS) for kind in kinds]
    return _Route(definition, attach, counts).make_apply(general) if _is_served(definition, counts) else None


def _is_served(definition: Definition, counts: Sequence[int]) -> bool:
    """Whether arguments that hold these numbers of tensors have one to differentiate, and none in an option."""
    pairs = zip(definition.inputs, counts)
    is_varied = any(count and name not in definition.nondifferentiable for name, count in pairs)
    return is_varied and not any(counts[len(definition.inputs) :]) and sum(counts) <= _MOST_TENSORS


def _with_containers(
    definition: Definition, attach: Callable[..., Any], general: Callable[..., Any]
) -> Callable[..., Any]:
    """`apply` for a closed rule's containers and records, which are taken apart as on the general path."""
    blank, methods = (
        Call(definition, attach, ()).replace(has_plain_arguments=False),
        definition.methods.values(),
    )

    @functools.cache
    def apply_for(*stops: int) -> Callable[..., Any] | None:
        counts = list(map(operator.sub, stops, (0, *stops)))
        if not _is_served(definition, counts) or any(name[0] == "_" for name in definition.residuals):
            return None
        return _Route(definition, attach, counts, has_containers=True).make_apply(lambda *_: NotImplemented)

    #: The latest slots that can be reused, and the code for them.
    latest: Any = (), None

    def take_apart(values: Sequence[Any]) -> tuple[list[Slot], list[Tensor], Callable[..., Any] | None]:
        nonlocal latest
        if functorch.is_transforming() or not all(map(blank.is_closed, methods)):
            return [], [], None
        try:
            slots, tensors = take_arguments(definition, values)
        except RuleError:
            return [], [], None
        is_plain = _TENSORS.issuperset(map(type, tensors)) and all(map(holds_plain_data, slots))
        flat = apply_for(*map(_stop, slots)) if is_plain and len(tensors) <= _MOST_TENSORS else None
        if flat and all(map(can_be_reused, slots)):
            latest = slots, flat
        return slots, tensors, flat

    @traced_whole_or_not_at_all
    def apply(*values: Any) -> Any:
        slots, flat = latest
        if not (tensors := flat and tensors_like(slots, values)):
            slots, tensors, flat = take_apart(values)
        out = flat(values, slots, *tensors) if flat else NotImplemented
        return general(*values) if out is NotImplemented else out

    return apply


class _Route(Form):
    """What the source of one form runs with, and its ways into the general path."""

    def make_apply(self, general: Callable[..., Any]) -> Callable[..., Any]:
        definition, derivative = self.definition, self.derivative
        #: For each form of call in which `jvp` is proved linear: that proof, its tangent, and the zeros in that.
        self._transposable: dict[Any, tuple[Proof, Any, tuple[Tensor, ...]]] = {}
        states = ((False, False), (True, False), (True, True))
        calls = [
            self.call.replace(grad_enabled=enabled, differentiated=tracked) for enabled, tracked in states
        ]
        places, saved_places = range(len(self.tensors)), [SEED, *self.call.kept]
        namespace = {
            **_NAMES,
            "announced": functools.partial(announced_in_passing, definition.rule),
            "calls": calls,
            "current_reach": definition.reach,
            "settings_in": definition.settings,
            "definition": definition,
            "derivative_watcher": Watcher.preset(self.call, derivative, saved_places),
            "forward_watchers": [ForwardWatcher.preset(call, definition.forward, places) for call in calls],
            "derivative": definition.derivatives[0].function,
            "derivative_method": definition.derivatives[0],
            "explain_failure": functools.partial(explain_failure, definition),
            "form": self,
            "forward": definition.forward.function,
            "forward_method": definition.forward,
            "general": general,
            "needs_of": functools.cache(self._needs),
            "places": places,
            "saved_places": saved_places,
        }
        apply = execute(f"{definition.name}.apply", self.source(), namespace)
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

    def read(self, slots: Sequence[Slot], returned: Any, ctx: Any) -> list[Any]:
        """What a derivative returned for containers, as one value for each tensor."""
        assert self.derivative
        count = len(self.definition.inputs)
        each = (returned,) if count == 1 else returned
        if type(each) is tuple and len(each) == count and (found := tensors_like(slots[:count], each)):
            return found
        with ReadingGradient():
            return for_each_input(
                self.call.replace(slots=slots), self.derivative, returned, ctx.needs_input_grad[1:]
            )

    def transpose(self, ctx: Any, saved: Sequence[Tensor], grad: Tensor, jvp: Callable[[Any], Any]) -> Any:
        """What backward returns. Autograd alone transposes a `jvp` that the general path has proved linear."""
        assert self.derivative
        needs, proof = ctx.needs_input_grad[1:], self.derivative.proof()
        form = ctx.facts[:-1], needs, _meta(grad)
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
            except RuntimeError:  # Some ops, such as `view_as_complex`, refuse zeros that take no memory.
                value = None
            finally:
                eager.set_grad_enabled(False)
                hide_hooks(were_hidden)
            if type(value) is Tensor and value.requires_grad and _meta(value) == form[2]:
                found = eager.gradients_of(value, grad, variables)
                if not any(each is None for each in found):
                    return None, *spread(found, needs)
        return self.fall_back(ctx, saved, (grad, *[None] * len(self.definition.residuals)), is_announced=True)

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
            roots = {s.rest.name: s.rest.root for s in constants[0] if s.kind == "structure"}
            held = {
                name: root.original.value for name, root in roots.items() if getattr(root, "original", None)
            }
            originals = {name: lambda value=value: value for name, value in held.items()}
            return self.call.replace(slots=constants[0], originals=originals)
        values = iter(constants)
        return self.call.replace(
            slots=[s if s.kind == "tensor" else s._replace(rest=next(values)) for s in self.call.slots]
        )

    def may_read(self, tensor: Tensor) -> bool:
        """Whether a method may read one of the tensor's Python attributes."""
        call = self.call.replace(attributes=frozenset(vars(tensor)))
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
        call = self.call_with(*constants).replace(**changes)
        call.callers, call.appearances = list(map(id, tensors)), dict(enumerate(map(appearance_of, tensors)))
        run = run or MethodRun(call, self.definition.forward, tensors, range(len(tensors)))
        run.call = call
        eager.set_grad_enabled(False)
        try:
            results, outcome = forward.examine(run, returned)
        finally:
            eager.set_grad_enabled(recording)
        results = call.conclude(tensors, results, outcome)
        if done.run:
            call.remember(tensors)
        is_real = not self.definition.partials or results[0].dtype in REAL_DTYPES
        is_usual = (
            is_real and outcome._replace(precision=autocast.Precision(), settings=None) == self.call.outcome
        )
        if (
            not (tracked and is_usual)
            or outcome.precision.widens
            or call.themselves
            or any(map(vars, tensors))
        ):
            return outcome.out.build(call.with_attributes(adopt(call, tensors, results, tracked)))
        out, *residuals = adopt(call, tensors, results, False)
        metas = [part for meta in call.input_metas for part in meta[:3]]
        facts = *metas, constants, outcome.precision.autocast, tuple(call.result_metas), outcome.settings
        return (
            self.attach(((out, *residuals), facts), *tensors)[0]
            if residuals
            else self.attach((out, facts), *tensors)
        )

    def fall_back(
        self, ctx: Any, saved: Sequence[Tensor], cotangents: tuple[Any, ...], is_announced: bool = False
    ) -> tuple[Any, ...]:
        if all(cotangent is None for cotangent in cotangents):
            return (None,) * len(ctx.needs_input_grad)
        call = self._call_at(ctx, saved, cotangents[0])
        call = call.replace(quiet=True) if is_announced else call
        return pulled_back(call, saved, cotangents, ctx.needs_input_grad[1:])

    def finish_backward(
        self, ctx: Any, saved: Sequence[Tensor], grad: Tensor, run: MethodRun | None, found: Any
    ) -> Any:
        call, method = self._call_at(ctx, saved, grad), self.derivative
        assert method
        run = run or MethodRun(call, method, (), ())
        run.call = call
        with ReadingGradient():
            values = Written(call, method, saved, ctx.needs_input_grad[1:]).read(run, found)
        return None, *(values if method.name == "vjp" else vjp_from_partials(call, values, grad))

    def _call_at(self, ctx: Any, saved: Sequence[Tensor], grad: Tensor) -> Call:
        *facts, constants, state, result_metas, settings = ctx.facts
        devices = [device or saved[self.call.kept.index(at)].device for at, device in enumerate(facts[2::3])]
        return self.call_with(*constants).replace(
            input_metas=list(map(Meta, facts[0::3], facts[1::3], devices)),
            result_metas=list(result_metas or [meta_of(grad)]),
            outcome=self.call.outcome._replace(
                precision=autocast.Precision(state or ()), settings=settings or None
            ),
            autocast=state or (),
            appearances={
                at: appearance_of(each) for at, each in zip(self.call.kept, saved) if at < len(devices)
            },
            differentiated=True,
        )

    def _needs(self, wanted: tuple[bool, ...]) -> Needs:
        return self.call.needs([index for index, need in enumerate(wanted[1:]) if need])
