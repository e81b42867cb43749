"""Run a derivative that the user wrote: hand it what it asks for, and project what it returns."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchrules._rule import autocast, in_place, projection
from torchrules._rule.primitives.primitive import Seeds
from torchrules._rule.reading.definition import Method
from torchrules._rule.reading.places import put_back
from torchrules._rule.reading.proof import Does
from torchrules._rule.reading.slots import Slot, or_zeros
from torchrules._rule.record import Record
from torchrules._rule.watching.history import HistoryCut, HistoryWatcher
from torchrules._rule.watching.run import MethodRun, by_place
from torchrules._rule.watching.shortcuts import share_of_zeros
from torchrules._rule.watching.stand_ins import SEED
from torchrules._rule.watching.watcher import Watcher
from torchrules._rule.watching.writes import has_derivatives_writes
from torchrules._structures.appearance import subclass_of
from torchrules._structures.matching import ReadingGradient
from torchrules._torch.compiler import assigned_attributes, tracing
from torchrules._torch.eager import (
    dual_level_shared,
    fills_every_grad,
    in_dual_level,
    subclasses_dispatch,
    subclasses_dispatching,
    version,
)
from torchrules._torch.functorch import ReverseLevel
from torchrules._words import listing


class Written:
    """One run of a written derivative, which `is_higher` if its result may be differentiated in turn."""

    #: For each result, the cuts that it depends on.
    cuts: list[list[HistoryCut]] = []
    #: In words, the first use of the transposed variables that autograd does not see.
    blind_use: str | None = None
    communicates = applies_rules = tests_finiteness = False
    #: Whether other values could make it run other ops.
    may_branch = True

    def __init__(
        self,
        call: Record,
        method: Method,
        saved: Sequence[Tensor],
        needs: Sequence[bool],
        is_higher: bool = False,
        transposing: ReverseLevel | None = None,
    ) -> None:
        self.call, self.method, self.saved, self.needs = call, method, saved, needs
        self.is_higher, self.transposing = is_higher, transposing

    def partials(self) -> list[Any]:
        """The partial derivative, a tensor or a number, for each input that needs one."""
        return self.read(*self._invoke(()))

    def linear(self, seeds: Seeds) -> Seeds:
        """What a `vjp` makes of cotangents, or a `jvp` of tangents."""
        call, filled, is_vjp = self.call, list(seeds), self.method.name == "vjp"
        metas = call.output_metas() if is_vjp else call.input_metas
        if call.definition.materializes:
            for index in range(len(seeds)) if is_vjp else call.differentiable():
                filled[index] = or_zeros(filled[index], metas[index])
        if is_vjp and call.has_plain_arguments:
            return self.read(*self._invoke(filled))
        with ReadingGradient() if is_vjp else dual_level_shared():
            return self.read(*self._invoke(filled))

    def read(self, run: MethodRun, returned: Any) -> list[Any]:
        """What the method returned, checked and fitted to the inputs or outputs that it belongs to."""
        call, method = self.call, self.method
        if method.name == "jvp":
            values, fit = projection.for_each_output(call, method, returned), projection.tangent_for
        else:
            values = projection.for_each_input(call, method, returned, self.needs)
            fit = projection.gradient_for if method.name == "vjp" else projection.partial_for
        if isinstance(run, Watcher):
            if (call.traced or self.transposing) and not call.definition.is_converted:
                self._refuse_attributes(run, values)
            values = run.finish(values)
            self.communicates, self.applies_rules = run.communicates, run.applies_rules
            if method.name == "vjp" and run.structures and fills_every_grad() and not self.transposing:
                # As in plain torch, an optimizer then passes over a parameter that took no part.
                values = [
                    None if run.is_blank(each) and self._may_be_weight(run, at) else each
                    for at, each in enumerate(values)
                ]
        if isinstance(run, HistoryWatcher):
            self.cuts, self.blind_use = [run.cuts_behind(value) for value in values], run.blind_use
            self.may_branch, self.tests_finiteness = run.may_branch, run.tests_finiteness
        return [None if value is None else fit(call, method, value, at) for at, value in enumerate(values)]

    def _refuse_attributes(self, run: MethodRun, values: list[Any]) -> None:
        """Raise if the method has given a result an attribute, which the next derivative would not find here."""
        # A subclass may pass its own on.
        for value in (each for each in values if _is_bare(each) and run.index_of(each) is None):
            if names := assigned_attributes(value):
                raise self.call.definition.error(
                    self.method,
                    f"sets the attribute `{min(names)}` of its result, which a graph or a transpose does not keep.",
                    "Put that value into the tensor itself, or keep this rule out of that mode.",
                )

    def _may_be_weight(self, run: MethodRun, index: int) -> bool:
        """Whether an input is a parameter, or a computed part of a structure, as under `functional_call`."""
        is_computed = index in self.call.computed and any(index in s.indices for s in self.call.structures())
        return is_computed or (index in run.places and run.is_parameter(run.places.index(index)))

    def _invoke(self, seeds: Seeds) -> tuple[MethodRun, Any]:
        call, method, count = self.call, self.method, len(seeds)
        put_back(call.outcome.used_up or [])
        run = self._start([*seeds, *self.saved], [*[SEED] * count, *call.kept])
        every = by_place(call.kept, run.given[count:], len(call.input_metas) + len(call.result_metas))
        for at, index in call.outcome.kept_inputs:
            every[len(call.input_metas) + at] = every[index]
        seed_from = call.outcome.out.build_seed if method.name == "vjp" else call.tangent_from
        args = [] if method.name == "partials" else [seed_from(run.given[:count])]
        kwargs: dict[str, Any] = {}
        for parameter in method.asks:
            value = self._value_of(run, parameter.name, every, parameter.default)
            if parameter.kind < parameter.VAR_POSITIONAL:
                args.append(value)
            elif parameter.kind is parameter.VAR_POSITIONAL:
                args += value
            else:
                kwargs.update(value if parameter.kind is parameter.VAR_KEYWORD else {parameter.name: value})
        # The `backward` of a loss that is a tensor subclass switches every subclass off.
        is_off = call.subclasses_dispatch and not (call.has_plain_arguments or subclasses_dispatch())
        try:
            with subclasses_dispatching() if is_off else contextlib.nullcontext():
                return run, run.run(call.outcome.precision.autocast, args, kwargs)
        except TypeError as error:
            if method.name == "jvp" and "NoneType" in str(error):
                self._explain_absent_tangents(args[0], error)
            if (self.is_higher or self.transposing) and "Number, not Tensor" in str(error):
                raise call.definition.error(
                    method,
                    f"passes a tensor as a number, which autograd cannot follow in this mode ({error}).",
                    "Use the tensor in arithmetic, as in `grad.expand_as(x)` or `a + alpha * b`.",
                ) from error
            raise

    def _explain_absent_tangents(self, tangent: Any, error: TypeError) -> None:
        definition = self.call.definition
        pairs = zip(definition.inputs, tangent) if definition.inputs[1:] else ()
        if absent := [name for name, each in pairs if each is None]:
            raise definition.error(
                self.method,
                f"failed on a `None` ({error}), which is the tangent that it gets for {listing(absent)}.",
                "An input that is a number, or is not differentiated, has none. Leave its term out, or pass a tensor.",
            ) from error

    def _start(self, tensors: Seeds, places: Sequence[int]) -> MethodRun:
        call, method, outcome = self.call, self.method, self.call.outcome
        # This comes first, since a copy counts its changes afresh.
        changed = self._changed_since_forward(tensors, places) if call.held or outcome.unread else ()
        tensors = autocast.widened(tensors) if outcome.precision.widens else tensors
        tensors = in_place.expendable(call, tensors, places) if call.definition.consumes else tensors
        if buffers := call.changing_buffers():  # The next run of the derivative needs them as they are.
            tensors = [t.clone() if t is not None and at in buffers else t for t, at in zip(tensors, places)]
        is_behind = bool(changed) or (not call.has_plain_arguments and has_derivatives_writes(call))
        run: Watcher | None = None
        if self.transposing or self.is_higher:
            has_history = not (outcome.residuals or outcome.has_ticket or outcome.constants)
            is_smooth = has_history and call.does(method) is Does.SMOOTH and call.runs_bare(method)
            seeds = (each for each, at in zip(tensors, places) if at == SEED and each is not None)
            may_test = any(method.proof().compares or _may_have_zeros(each) for each in seeds)
            # Only a watcher can mend the tangent of a complex power.
            if self.transposing or is_behind or not is_smooth or may_test or in_dual_level():
                run = HistoryWatcher(call, method, tensors, places, self._wanted(), self.transposing)
        elif is_behind or not call.runs_bare(method):
            run = Watcher(call, method, tensors, places, self._wanted())
        if run is None:
            return MethodRun(call, method, tensors, places)
        run.note_changed(changed)
        return run

    def _changed_since_forward(self, tensors: Seeds, places: Sequence[int]) -> list[int]:
        """The positions of the tensors that were held, not saved, and that have been changed in place."""
        then = {**self.call.held, **dict(self.call.outcome.unread)}
        return [
            at
            for at, (tensor, place) in enumerate(zip(tensors, places))
            if tensor is not None and place in then and version(tensor) != then[place]
        ]

    def _wanted(self) -> list[int]:
        return [*self.call.tracked, *(index for index, need in enumerate(self.needs) if need)]

    def _value_of(self, run: MethodRun, name: str, every: list[Any], default: Any) -> Any:
        call, definition = self.call, self.call.definition
        if name in definition.arguments:
            return run.argument(call.seen_slots[definition.arguments.index(name)], every)
        if name == "needs":
            return call.needs([index for index, need in enumerate(self.needs) if need])
        slot = call.outcome.out if name == "out" else dict(call.outcome.residuals).get(name)
        # A write to the copy of an argument must not pass for one to the argument.
        build = run.argument if name in call.outcome.borrowed else Slot.build
        return default if slot is None else build(slot, every[len(call.input_metas) :])


def _is_bare(value: object) -> bool:
    return isinstance(value, Tensor) and subclass_of(value) is None


def _may_have_zeros(seed: Tensor) -> bool:
    return tracing() or not seed.is_cpu or share_of_zeros(seed) > 0


def vjp_from_partials(call: Record, partials: list[Any], cotangent: Any) -> Seeds:
    gradients: list[Tensor | None] = []
    for partial, meta in zip(partials, call.input_metas):
        is_tensor = isinstance(partial, Tensor)
        if not is_tensor and (partial is None or _is(partial, 0)):
            gradients.append(None if partial is None else meta.zeros())
            continue
        if isinstance(partial, complex):
            partial = partial.conjugate()
        elif is_tensor and partial.is_complex():
            partial = partial.conj()
        term = widened(cotangent, meta.dtype)
        term = term * partial if is_tensor or not _is(partial, 1) else term
        term = term if projection.is_same_shape(term.shape, meta.shape) else term.sum_to_size(meta.shape)
        gradients.append(projection.cast_like(term, meta))
    return gradients


def jvp_from_partials(call: Record, partials: list[Any], tangents: Seeds) -> Seeds:
    meta = call.result_metas[0]
    total = None
    for partial, tangent in zip(partials, tangents):
        if tangent is not None and not _is(partial, 0):
            tangent = widened(tangent, meta.dtype)
            term = tangent if _is(partial, 1) else tangent * partial
            total = term if total is None else total + term
    return [meta.zeros() if total is None else projection.spread_like(total, meta)]


def widened(seed: Tensor, dtype: torch.dtype) -> Tensor:
    """The seed in a dtype that also holds `dtype`, so that a product or a sum does not overflow on the way."""
    return seed if seed.dtype == dtype else seed.to(torch.promote_types(seed.dtype, dtype))


def _is(partial: Any, number: int) -> bool:
    # Asking a symbolic float would pin the compiled graph to its value.
    return type(partial) in (int, float, bool) and partial == number
