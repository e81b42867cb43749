"""Both directions of a rule's derivative, from whichever one was written."""

import contextlib
import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torchrules._errors import RuleError
from torchrules._rule import autocast, forward, in_place
from torchrules._rule.opaque.derivative import derive_opaquely
from torchrules._rule.opaque.marked import opaque_linear, opaque_partials, opaque_transposed
from torchrules._rule.opaque.tickets import redeemed
from torchrules._rule.primitives import transpose
from torchrules._rule.primitives.deferred import fail_when_run, refuse_if_any
from torchrules._rule.primitives.primitive import Seeds
from torchrules._rule.primitives.tripwire import tripwire
from torchrules._rule.reading.definition import Definition, Method
from torchrules._rule.reading.failures import Untraceable
from torchrules._rule.reading.slots import Meta
from torchrules._rule.record import Record
from torchrules._rule.stale_attributes import refuse_stale_gradients
from torchrules._rule.watching import draws
from torchrules._rule.watching.advanced import checked
from torchrules._rule.watching.history import (
    COMMUNICATION_FIX,
    OPAQUE_FIX,
    HistoryCut,
    HistoryWatcher,
    no_higher_derivative,
    not_transposed,
)
from torchrules._rule.watching.identity import with_saved_as_themselves
from torchrules._rule.watching.overtaken import with_its_settings
from torchrules._rule.watching.run import by_place
from torchrules._rule.watching.second_run import Direction, for_a_probe
from torchrules._rule.watching.stored import refuse_hooks_on_stored
from torchrules._rule.written import Written, jvp_from_partials, vjp_from_partials
from torchrules._structures.dtypes import is_inexact
from torchrules._torch import eager, functorch
from torchrules._torch.compiler import tracing
from torchrules._torch.functorch import ReverseLevel

#: How many forms of call a derivative's linearity is remembered for.
MOST_FORMS = 256


def vjp(call: Record, saved: Sequence[Tensor], cotangents: Seeds, needs: Sequence[bool]) -> Seeds:
    """The inputs' gradients, given the results' cotangents."""
    if call.definition.consumes and in_place.is_last_use(call, cotangents):
        call = call.replace(is_last_use=True)
    try:
        gradients = _derive(call, _vjp, saved, cotangents, needs)
    except BaseException:
        # The graph is not freed after all, and a kernel may have overwritten these.
        for tensor, place in zip(saved, call.kept) if call.is_last_use else ():
            if place in call.consumed():
                eager.count_change(tensor)
        raise
    return refuse_stale_gradients(call, call.unlinked, gradients) if call.unlinked else gradients


def jvp(call: Record, saved: Sequence[Tensor], tangents: Seeds) -> Seeds:
    """The results' tangents, given the inputs'."""
    return _derive(call, _jvp, saved, tangents, [tangent is not None for tangent in tangents])


def _derive(
    call: Record, direction: Direction, saved: Sequence[Tensor], seeds: Seeds, needs: Sequence[bool]
) -> Seeds:
    """Run one direction of the derivative: here, or as plain Python where a tracer or a vmap cannot follow it."""
    if functorch.is_stifled():
        return functorch.outside_inference_mode(_derive, call, direction, saved, seeds, needs)  # type: ignore[no-any-return]
    traced = call.traced and tracing()
    if not eager.in_dual_level() and (eager.has_dual_level() if traced else functorch.inside_jvp()):
        with eager.dual_level_restored():  # This backward pass is itself a step of a compiled graph.
            return _derive(call, direction, saved, seeds, needs)
    if call.forbidden and (torch.is_grad_enabled() or eager.in_dual_level()):
        call = call.replace(forbids_in_derivative=True)
    if call.outcome.by_ticket:
        has_values = not traced and not any(seed.is_meta for seed in seeds if seed is not None)
        if has_values and not functorch.is_batched_anywhere(saved[-1]):
            with redeemed(call, saved[-1]) as own:
                return direction(own, saved, seeds, needs)
    elif not (traced and call.defers_derivative):
        try:
            return direction(call, saved, seeds, needs)
        except Untraceable:
            may_loop = "vmap" in call.definition.methods or call.is_closed(call.definition.derivatives[0])
            is_batched = functorch.any_legacy_batched(seeds)
            if not traced and not (may_loop and (is_batched or functorch.open_vmaps())):
                raise
        except RuleError as error:
            if not traced:
                raise
            # A tracer differentiates all that it might be asked to. The error is due only if it is asked.
            witness = next(seed for seed in seeds if seed is not None)
            return fail_when_run(error, witness, [m and m.zeros() for m in _metas(call, direction, needs)])
    return derive_opaquely(call, direction, saved, seeds, needs, _metas(call, direction, needs))


def _metas(call: Record, direction: Direction, needs: Sequence[bool]) -> list[Meta | None]:
    if direction is _vjp:
        return call.gradient_metas(needs)
    return [meta if is_inexact(meta) else None for meta in call.result_metas]


@with_its_settings
@checked
def _vjp(call: Record, saved: Sequence[Tensor], cotangents: Seeds, needs: Sequence[bool]) -> Seeds:
    definition, count = call.definition, call.output_count
    if call.outcome.effects.guarded:
        refuse_hooks_on_stored(call)
    if call.outcome.noise:
        cotangents = [None if at in call.outcome.noise else each for at, each in enumerate(cotangents)]
    of_outputs, of_residuals = cotangents[:count], [None] * count + list(cotangents[count:])
    if constants := call.outcome.constants:  # Only a derivative that reads one can give it a cotangent.
        of_outputs = [None if at in constants else each for at, each in enumerate(of_outputs)]
        of_residuals = [
            each if at in constants or at >= count else None for at, each in enumerate(cotangents)
        ]
    has_residuals = bool(constants or cotangents[count:]) and any(each is not None for each in of_residuals)
    derivation = _Derivation(call, saved, needs, of_outputs)
    gradients: Seeds
    if all(cotangent is None for cotangent in of_outputs):
        gradients = [None] * len(needs)
    elif definition.partials:
        gradients = derivation.guarded(vjp_from_partials(call, derivation.partials(), of_outputs[0]), True)
    elif definition.vjp:
        gradients = derivation.guarded(derivation.as_written(definition.vjp), True)
    else:
        gradients = derivation.guarded(derivation.transposed(call.gradient_metas(needs)), False)
    if not has_residuals:
        return gradients
    if call.recompute:
        again = functools.partial(_residuals, call, saved, of_residuals)
        with _recomputing(call, is_needed=True):
            others = transpose.pull_back(again, _inputs_of(call, saved), needs, of_residuals)
    else:  # These are the zeros of a traced tripwire. If nothing used them, its error would be dropped.
        zero = sum(cotangent.real.sum() for cotangent in of_residuals if cotangent is not None)
        others = [meta and meta.zeros() + zero for meta in call.gradient_metas(needs)]
    return [a if b is None else b if a is None else a + b for a, b in zip(gradients, others)]


@with_its_settings
@checked
def _jvp(call: Record, saved: Sequence[Tensor], tangents: Seeds, needs: Sequence[bool]) -> Seeds:
    definition, count = call.definition, call.output_count
    outputs = call.output_metas()
    derivation = _Derivation(call, saved, needs, tangents)
    found: Seeds
    if not any(outputs):
        found = [None] * count
    elif definition.partials:
        partials = derivation.partials()
        derivation.refuse_if_communicating()
        found = derivation.guarded(jvp_from_partials(call, partials, tangents), False)
    elif definition.jvp:
        found = derivation.guarded(derivation.as_written(definition.jvp), True)
    else:
        found = derivation.guarded(derivation.transposed(outputs), False)
    # These zeros are never used as values. They let a tripwire tell that a residual is being differentiated.
    metas = [None if at < count and outputs[at] else m for at, m in enumerate(_metas(call, _jvp, needs))]
    others: Seeds = [meta and meta.zeros() for meta in metas]
    if call.recompute and (
        call.outcome.residuals or (call.outcome.constants and "out" in definition.requested)
    ):
        again = functools.partial(_residuals, call, saved, None)
        with _recomputing(call, is_needed=False):
            pushed = transpose.push_forward(again, _inputs_of(call, saved), metas, tangents)
            others = [zero if tangent is None else tangent for zero, tangent in zip(others, pushed)]
    return [found[at] if at < count and outputs[at] else other for at, other in enumerate(others)]


@contextlib.contextmanager
def _recomputing(call: Record, is_needed: bool) -> Iterator[None]:
    """Surround the differentiation of a `forward`, which was free to overwrite what autograd needs."""
    try:
        yield
    except RuntimeError as error:
        if "modified by an inplace operation" not in str(error):
            raise
        call.recomputes_in_vain = True
        if is_needed:
            raise no_higher_derivative(
                call.definition,
                call.definition.forward,
                "a value that it overwrites in place, which `recompute` needs",
                "Use the out-of-place op there.",
            ) from error


def _inputs_of(call: Record, saved: Sequence[Tensor]) -> list[Tensor]:
    return by_place(call.kept, saved)[: len(call.input_metas)]


def _residuals(
    call: Record, saved: Sequence[Tensor], cotangents: Seeds | None, inputs: Sequence[Tensor]
) -> Seeds:
    """Run `forward` again under autograd, for `recompute = True`. Returns its residuals and constants, by place."""
    method = call.definition.forward
    run = HistoryWatcher(call, method, inputs, range(len(inputs)), (), None)
    args, kwargs = call.arguments_for(method, [run.argument(slot, run.given) for slot in call.slots])
    results = forward.split(call, run.run(call.autocast, args, kwargs), method)[0]
    constants = call.outcome.constants if "out" in call.definition.requested else ()
    residuals = [
        each if at >= call.output_count or at in constants else None for at, each in enumerate(results)
    ]
    draws.check(run)
    for at, residual in enumerate(residuals):
        for cut in () if residual is None else run.cuts_behind(residual):
            if cotangents is not None and cotangents[at] is not None:
                raise no_higher_derivative(call.definition, method, cut.through, cut.fix)
            if cotangents is None:  # The tangent may never be used. If it is, the residual's tripwire tells.
                call.recomputes_in_vain = True
    spent = call.consumed() if call.is_last_use else ()
    for place, first in () if tracing() else zip(call.kept, saved):
        again = residuals[place - len(inputs)] if 0 <= place - len(inputs) < len(residuals) else None
        if again is not None and is_inexact(again) and place not in spent:
            tolerance = torch.finfo(first.dtype).eps ** 0.5
            fault = torch.as_tensor(first.shape != again.shape or transpose.differ(first, again, tolerance))
            refuse_if_any("recomputation", fault, functools.partial(_recomputed_otherwise, call), [])
    return residuals


def _recomputed_otherwise(call: Record) -> RuleError:
    return call.definition.error(
        call.definition.forward,
        "gave other residuals when it ran again for `recompute`, so something that it reads has changed.",
        "Pass that as an input or an option.",
    )


class _Derivation:
    """One run of the written derivative, and the cuts that it made."""

    #: Whether other values could make the method run other ops.
    may_branch = True
    tests_finiteness = False

    def __init__(self, call: Record, saved: Sequence[Tensor], needs: Sequence[bool], seeds: Seeds) -> None:
        call = call.with_results_attributes() if call.outcome.attributes else call
        call = with_saved_as_themselves(call, saved) if call.definition.is_converted else call
        self.call, self.saved, self.needs, self.seeds = call, saved, needs, seeds
        self.method = call.definition.derivatives[0]
        self.given = [tensor for tensor in (*saved, *seeds) if tensor is not None]
        self.is_higher = _may_be_differentiated(self.given)
        #: For each of the written method's results, the cuts that it depends on.
        self.cuts: list[list[HistoryCut]] = []
        self.communicates, self.applies_rules = call.outcome.communicates, False

    def partials(self) -> list[Any]:
        if self.method.opaque:
            self._cut_everything(self.saved, len(self.needs))
            return opaque_partials(self.call, self.method, self.saved, self.needs)
        written = Written(self.call, self.method, self.saved, self.needs, self.is_higher)
        partials = written.partials()
        self._note(written)
        return partials

    def as_written(self, method: Method) -> Seeds:
        self.method = method
        results = self._linear(self.call, self.seeds)
        if method.opaque:
            self._cut_everything(self.given, len(results))
        return results

    def transposed(self, variables: transpose.Variables) -> Seeds:
        self.refuse_if_communicating()
        refusal = functools.partial(_not_linear, self.call.definition, self.method)
        if self.method.opaque:
            self._cut_everything(self.saved, 1)
            return opaque_transposed(
                self.call, self.method, self.saved, self.needs, variables, self.seeds, refusal
            )
        call, method = self.call, self.method
        form = None if self.is_higher else form_of(call, method, self.needs)
        proofs = method.proof().linearity if form else {}
        # The method sets its own precision. The caller's autocast must not lower its transpose.
        run = autocast.under((), transpose.transpose)
        idle = call.outcome.idle if method.name == "jvp" and eager.fills_every_grad() else ()
        linear = functools.partial(self._linear, call)
        try:
            results, linearity = run(
                linear, self._on_probe, variables, self.seeds, refusal, proofs.get(form), idle
            )
        except RecursionError:
            raise refusal(
                "it applies its own rule to that, whose derivative is then this one again"
            ) from None
        if self.tests_finiteness:
            results = transpose.unless_unmasked(self.seeds, refusal, results, infinities_too=True)
        self.refuse_if_communicating()
        if not self.may_branch:
            if len(proofs) > MOST_FORMS:
                proofs.clear()
            proofs[form] = linearity
        return results  # type: ignore[no-any-return]

    def refuse_if_communicating(self) -> None:
        if self.communicates:
            raise not_transposed(self.call, self.method)

    def guarded(self, results: Seeds, separately: bool) -> Seeds:
        """`results`, made to raise if they are differentiated through a cut.

        `separately` says that each depends only on the written method's result in the same place.
        """
        if self.is_higher and self.communicates and not self.applies_rules:
            # Differentiating the derivative transposes it, which one rank cannot do.
            cuts = [
                HistoryCut(tensor, "a collective", COMMUNICATION_FIX)
                for tensor in self.given
                if is_inexact(tensor)
            ]
            self.cuts, separately = [cuts], False
        if not self.is_higher or not any(self.cuts):
            return results
        every = [cut for cuts in self.cuts for cut in cuts]
        wires: dict[tuple[int, ...], Tensor] = {}
        guarded = []
        for at, result in enumerate(results):
            reasons: dict[tuple[str, str], dict[int, Tensor]] = {}
            # Nothing in an empty one can be wrong, and torch cannot multiply by a scalar in an empty batch.
            is_empty = result is None or not (tracing() or functorch.raw(result).numel())
            for cut in () if is_empty else self.cuts[at] if separately else every:
                reasons.setdefault((cut.through, cut.fix), {})[id(cut.source)] = cut.source
            for reason, sources in reasons.items():
                key = tuple(sources)
                if key not in wires:
                    error = functools.partial(
                        no_higher_derivative, self.call.definition, self.method, *reason
                    )
                    wires[key] = tripwire(self.call.name, list(sources.values()), error)
                assert result is not None
                # As a factor, it stays in a derivative by anything else, and is there for the one after that.
                result = result * (1 + wires[key].to(result.device, result.dtype.to_real()))
            guarded.append(result)
        return guarded

    def _on_probe(self, probe: Seeds) -> Seeds:
        return self._linear(for_a_probe(self.call, self.method), probe)

    def _linear(self, call: Record, seeds: Seeds, level: ReverseLevel | None = None) -> Seeds:
        method = self.method
        if method.opaque:
            return opaque_linear(call, method, self.saved, self.needs, seeds)
        written = Written(call, method, self.saved, self.needs, self.is_higher, level)
        results = written.linear(seeds)
        if written.blind_use:
            raise _not_linear(call.definition, method, written.blind_use)
        self._note(written)
        return results

    def _note(self, written: Written) -> None:
        self.cuts = self.cuts or written.cuts  # A probe's cuts are no part of the result.
        self.communicates |= written.communicates
        self.applies_rules |= written.applies_rules
        self.may_branch &= written.may_branch
        self.tests_finiteness |= written.tests_finiteness

    def _cut_everything(self, sources: Sequence[Tensor], count: int) -> None:
        self.cuts = [
            [HistoryCut(source, "an opaque method", OPAQUE_FIX) for source in sources if is_inexact(source)]
        ] * count


def form_of(call: Record, method: Method, needs: Sequence[bool]) -> Hashable:
    """All that a closed derivative can learn of a call without reading values; or `None` if it can learn more."""
    outcome = call.outcome
    results = [
        *(outcome.out.rest if outcome.out.kind == "tuple" else [outcome.out]),
        *dict(outcome.residuals).values(),
    ]
    is_known = call.has_plain_arguments and all(slot.kind == "tensor" for slot in results)
    if not is_known or call.traced or tracing() or not call.is_closed(method):
        return None
    metas = *call.input_metas, *call.result_metas
    return repr(call.slots), metas, tuple(needs), outcome.residuals, outcome.precision


def _may_be_differentiated(tensors: Sequence[Tensor]) -> bool:
    if torch.is_grad_enabled() and any(map(functorch.requires_grad_anywhere, tensors)):
        return True
    return functorch.inside_jvp() or (
        eager.in_dual_level() and any(eager.tangent_levels(functorch.raw(tensor)) for tensor in tensors)
    )


def _not_linear(definition: Definition, method: Method, why: str) -> RuleError:
    mode, other = ("forward mode", "jvp") if method.name == "vjp" else ("reverse mode", "vjp")
    first = method.parameters[0].name
    return definition.error(
        method,
        f"must be linear in `{first}` for {mode} to be derived from it, but {why}.",
        f"Write `{other}` as well, or keep this rule out of {mode}.",
    )
