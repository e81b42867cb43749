"""The commonest call, without the general path's bookkeeping: plain tensors in, one out, in reverse mode.

It decides nothing by itself. It runs a method as the general path would, closed or watched, tests that the result
is the usual one, and leaves anything else to that path.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled, is_inference_mode_enabled

from torchrules import _events
from torchrules._rule import forward as general_forward
from torchrules._rule.call import Call
from torchrules._rule.markers import Kept
from torchrules._rule.primitives.ambient import Ambient
from torchrules._rule.primitives.announce import announced_in_passing
from torchrules._rule.primitives.dispatch import adopt
from torchrules._rule.primitives.nodes import make_attach, pulled_back
from torchrules._rule.projection import is_broadcast
from torchrules._rule.reading.definition import Definition
from torchrules._rule.reading.failures import explain_failure
from torchrules._rule.reading.proof import Does
from torchrules._rule.reading.slots import CONSTANT_TYPES, Meta, Slot, meta_of
from torchrules._rule.record import ONE_TENSOR, Outcome
from torchrules._rule.watching.forward import ForwardWatcher
from torchrules._rule.watching.stand_ins import SEED
from torchrules._rule.watching.watcher import Run, Watcher
from torchrules._rule.written import Needs, Written, vjp_from_partials
from torchrules._torch.compiler import dispatch_modes
from torchrules._torch.eager import (
    autocast_active,
    dual_level,
    function_mode_active,
    jit_tracing,
    plain_version,
    set_grad_enabled,
    shares_storage,
    view_base,
)
from torchrules._torch.frames import traced_whole_or_not_at_all
from torchrules._torch.functorch import innermost, is_legacy_batched, level_of
from torchrules._torch.replays import active_modes

_TENSORS = (Tensor, torch.nn.Parameter)
_REAL = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
_CLOSED = Does.NUMBERS
_meta = operator.attrgetter("shape", "dtype", "device")
_is_broadcast = functools.lru_cache(maxsize=256)(is_broadcast)


def fast_path(
    definition: Definition, attach: Callable[..., Any], general: Callable[..., Any], kinds: Sequence[type]
) -> Callable[..., Any] | None:
    """`apply` for arguments of these types, if it serves them."""
    count = len(definition.inputs)
    is_served = (
        not (definition.by_autograd or definition.packed_input or definition.packed_option)
        and any(kind in _TENSORS for kind in kinds)
        and all(kind in _TENSORS or kind in CONSTANT_TYPES for kind in kinds[:count])
        and all(kind in CONSTANT_TYPES for kind in kinds[count:])
    )
    return _Form(definition, attach, kinds).make_apply(general) if is_served else None


def _is_surrounded() -> bool:
    """Whether a watcher or an override must see the call."""
    return any(isinstance(mode, (Watcher, Ambient)) for mode in active_modes())


def _picker(indices: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    first = indices[0] if indices else 0
    is_run = list(indices) == list(range(first, first + len(indices)))
    return (
        operator.itemgetter(slice(first, first + len(indices))) if is_run else operator.itemgetter(*indices)
    )


class _Form:
    """All that follows from the types of a call's arguments."""

    def __init__(self, definition: Definition, attach: Callable[..., Any], kinds: Sequence[type]) -> None:
        self.definition = definition
        self.positions = [at for at, kind in enumerate(kinds) if kind in _TENSORS]
        self.others = [at for at, kind in enumerate(kinds) if kind not in _TENSORS]
        before = [sum(kind in _TENSORS for kind in kinds[:at]) for at in range(len(kinds))]
        slots = [
            Slot("tensor", start, start + 1) if kind in _TENSORS else Slot("constant", start, start)
            for start, kind in zip(before, kinds)
        ]
        residuals = tuple(
            (name, Slot("tensor", at, at + 1)) for at, name in enumerate(definition.residuals, 1)
        )
        self.outcome = Outcome(ONE_TENSOR.out, residuals) if residuals else ONE_TENSOR
        #: The call, apart from its constants and shapes.
        self.call = Call(definition, attach, slots)
        blank: Any = [None]
        self.call.describe(blank * len(self.positions), blank * (1 + len(residuals)), self.outcome)

    def call_with(self, constants: Sequence[Any], **changes: Any) -> Call:
        slots = list(self.call.slots)
        for at, constant in zip(self.others, constants):
            slots[at] = slots[at]._replace(rest=constant)
        return self.call.but(slots=slots, **changes)

    def make_apply(self, general: Callable[..., Any]) -> Callable[..., Any]:
        definition, positions, places = self.definition, self.positions, range(len(self.positions))
        rule, method, function = definition.rule, definition.forward, definition.forward.function
        count, options, residuals = len(definition.inputs), definition.options, definition.residuals
        pick_tensors, pick_constants = _picker(positions), _picker(self.others)
        varied = self.call.differentiable()
        constant = [at for at in places if at not in varied]
        is_opaque, is_elementwise, is_single = method.opaque, bool(definition.partials), len(positions) == 1
        calls = {
            (enabled, tracked): self.call.but(grad_enabled=enabled, differentiated=tracked)
            for enabled, tracked in ((True, True), (True, False), (False, False))
        }
        attach = make_attach(
            definition.name, rule, forward=self._make_record(), backward=self._make_backward()
        )

        @traced_whole_or_not_at_all
        def apply(*values: Any) -> Any:
            if (
                innermost() is not None
                or dual_level() >= 0
                or autocast_active()
                or dispatch_modes()
                or jit_tracing()
                or (function_mode_active() and _is_surrounded())
            ):
                return general(*values)
            tensors = pick_tensors(values)
            proof, recording, tracked = method.proof(), is_grad_enabled(), False
            is_closed = proof.does <= _CLOSED and not is_opaque
            for tensor in tensors:
                if level_of(tensor) != -1 or is_legacy_batched(tensor) or (is_opaque and tensor.is_meta):
                    return general(*values)
                if tensor.__dict__ and not self._ignores(tensor):
                    return general(*values)
                tracked = tracked or tensor.requires_grad
            if constant:
                tensors = [
                    t.detach() if at in constant and t.requires_grad else t for at, t in enumerate(tensors)
                ]
                tracked = any(tensor.requires_grad for tensor in tensors)
            tracked = tracked and recording
            try:
                before = (recording or not is_inference_mode_enabled()) and list(map(plain_version, tensors))
            except RuntimeError:  # An inference tensor, outside its mode.
                return general(*values)
            if _events.observers and not announced_in_passing(rule, "forward"):
                return general(*values)

            args, run = values, None
            set_grad_enabled(False)
            try:
                if not is_closed:
                    run = ForwardWatcher(calls[recording, tracked], method, tensors, places)
                    args = run.given if not self.others else _placed(values, positions, run.given)
                kwargs = dict(zip(options, args[count:])) if options else {}
                if run is None:
                    returned = function(*args[:count], **kwargs) if options else function(*args)
                else:
                    returned = run.call_method(function, args[:count] if options else args, kwargs)
            except RuntimeError as error:
                explain_failure(definition, method, error)
                raise
            finally:
                set_grad_enabled(recording)
            if before and before != (after := list(map(plain_version, tensors))):
                raise Run(self.call, method, tensors, places).first_changed(before, after)

            out, kept = returned, ()
            if residuals:
                is_whole = type(returned) is Kept and tuple(sorted(returned.residuals)) == residuals
                out, kept = (
                    (returned.out, [returned.residuals[n] for n in residuals]) if is_whole else (None, ())
                )
            metas = list(map(_meta, tensors))
            is_usual = type(out) is Tensor and view_base(out) is None and not out.requires_grad
            if is_usual and is_elementwise:
                if is_single and varied:
                    is_usual = out.shape == metas[0][0] and metas[0][1] in _REAL
                else:
                    shapes = tuple([metas[at][0] for at in varied if metas[at][1] in _REAL])
                    is_usual = 0 < len(shapes) == len(varied) and _is_broadcast(out.shape, shapes)
            for tensor in tensors:
                is_usual = is_usual and not shares_storage(out, tensor)
            for residual in kept:
                is_usual = is_usual and type(residual) is Tensor
            if not is_usual or (run is not None and not run.is_routine((out, *kept))):
                call = self.call_with(pick_constants(values), grad_enabled=recording, differentiated=tracked)
                return self._finish_forward(call, run, list(tensors), returned)
            if not tracked:
                return out
            if kept:
                results = (out, *[residual.detach() for residual in kept])
                return attach((results, pick_constants(values), metas), *tensors)[0]
            return attach((out, pick_constants(values), metas), *tensors)

        return apply

    def _ignores(self, tensor: Tensor) -> bool:
        """Whether every method is closed, and reads none of the tensor's Python attributes."""
        call = self.call.but(attributes=frozenset(vars(tensor)))
        return all(map(call.is_closed, self.definition.methods.values()))

    def _finish_forward(self, call: Call, run: Run | None, tensors: list[Tensor], returned: Any) -> Any:
        run = run or Run(call, self.definition.forward, tensors, range(len(tensors)))
        run.call = call
        with torch.no_grad():
            results, outcome = general_forward.examine(run, returned)
        results = call.conclude(tensors, results, outcome)
        return outcome.out.build(adopt(call, tensors, results, call.differentiated))

    def _make_record(self) -> Callable[..., Any]:
        pick_saved, has_residuals = _picker(self.call.kept), bool(self.definition.residuals)

        def record(ctx: Any, done: tuple[Any, ...], *tensors: Tensor) -> Any:
            results, ctx.constants, ctx.metas = done
            ctx.materialize_grads = False  # A zero cotangent times a NaN partial would be NaN.
            ctx.to_save = tuple(pick_saved((*tensors, *results) if has_residuals else (*tensors, results)))
            if has_residuals:
                ctx.result_metas = list(map(meta_of, results))
            return results

        return record

    def _call_at(self, ctx: Any, grad: Tensor) -> Call:
        result_metas = ctx.result_metas if self.definition.residuals else [meta_of(grad)]
        metas = [Meta(*meta) for meta in ctx.metas]
        return self.call_with(
            ctx.constants, input_metas=metas, result_metas=result_metas, differentiated=True
        )

    def _fall_back(self, ctx: Any, saved: Sequence[Tensor], cotangents: tuple[Any, ...]) -> tuple[Any, ...]:
        if all(cotangent is None for cotangent in cotangents):
            return (None,) * len(ctx.needs_input_grad)
        return pulled_back(self._call_at(ctx, cotangents[0]), saved, cotangents, ctx.needs_input_grad[1:])

    def _make_backward(self) -> Callable[..., Any]:
        definition, call, positions = self.definition, self.call, self.positions
        method = definition.partials or definition.vjp
        if method is None or method.opaque or any(p.kind > p.POSITIONAL_OR_KEYWORD for p in method.asks):
            return traced_whole_or_not_at_all(
                lambda ctx, *seeds: self._fall_back(ctx, ctx.saved_tensors, seeds)
            )
        rule, function, is_vjp, count = (
            definition.rule,
            method.function,
            method.name == "vjp",
            len(definition.inputs),
        )
        # The derivative's arguments are picked from the cotangent, the saved tensors, the constants and `needs`.
        names = [*(definition.arguments[at] for at in positions), "out", *definition.residuals]
        pool = [
            "grad",
            *(names[at] for at in call.kept),
            *(definition.arguments[at] for at in self.others),
            "needs",
        ]
        pick_args = _picker([0] * is_vjp + [pool.index(parameter.name) for parameter in method.asks])
        places, asks_needs = [SEED, *call.kept], "needs" in definition.asked

        @functools.cache
        def needs_of(wanted: tuple[bool, ...]) -> Needs:
            by_name = dict(zip(names, wanted[1:]))
            return Needs(definition.name, {name: by_name.get(name, False) for name in definition.inputs})

        @traced_whole_or_not_at_all
        def backward(ctx: Any, grad: Any, *others: Any) -> tuple[Any, ...]:
            saved = ctx.saved_tensors
            if (
                grad is None
                or (others and any(other is not None for other in others))
                or is_grad_enabled()
                or innermost() is not None
                or dual_level() >= 0
                or autocast_active()
                or dispatch_modes()
                or (function_mode_active() and _is_surrounded())
                or (_events.observers and not announced_in_passing(rule, "vjp"))
            ):
                return self._fall_back(ctx, saved, (grad, *others))
            given = tensors = (grad, *saved)
            run, wanted = None, ctx.needs_input_grad
            before = list(map(plain_version, tensors))
            if method.proof().does > _CLOSED:
                run = Watcher(call, method, tensors, places)
                given = run.given
            args = pick_args((*given, *ctx.constants, asks_needs and needs_of(wanted)))
            try:
                returned = function(*args) if run is None else run.call_method(function, args, {})
            except RuntimeError as error:
                explain_failure(definition, method, error)
                raise
            if before != (after := list(map(plain_version, tensors))):
                raise Run(call, method, tensors, places).first_changed(before, after)

            values = (returned,) if count == 1 else returned
            if type(values) is tuple and len(values) == count:
                gradients: list[Any] = [None]
                for at, meta, is_wanted in zip(positions, ctx.metas, wanted[1:]):
                    value = values[at]
                    if not is_wanted:
                        value = None
                    elif type(value) is Tensor and is_vjp:
                        if _meta(value) != meta:
                            break
                    elif type(value) is Tensor and value.shape == grad.shape and value.dtype in _REAL:
                        value = grad * value  # Autograd sums it over broadcast dimensions, and casts it.
                    elif type(value) in (int, float) and value and not is_vjp:
                        value = grad if value == 1 else grad * value
                    else:
                        break
                    gradients.append(value)
                else:
                    if run is None or run.is_routine(gradients if is_vjp else ()):
                        return tuple(gradients)
            own = self._call_at(ctx, grad)
            run = run or Run(own, method, tensors, places)
            run.call = own
            found = Written(own, method, saved, wanted[1:]).read(run, returned)
            return None, *(found if is_vjp else vjp_from_partials(own, found, grad))

        return backward


def _placed(values: Sequence[Any], positions: Sequence[int], tensors: Sequence[Tensor]) -> list[Any]:
    placed = list(values)
    for at, tensor in zip(positions, tensors):
        placed[at] = tensor
    return placed
