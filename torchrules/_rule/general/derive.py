"""Both directions of a rule's derivative, from whichever one was written."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchrules._errors import RuleError
from torchrules._rule.general import opaque_derivatives as opaque
from torchrules._rule.general.invoke import Untraceable
from torchrules._rule.general.written import Written, jvp_from_partials, vjp_from_partials
from torchrules._rule.guards.cuts import Cut, CutWatcher, mentions_no_cut
from torchrules._rule.primitives.primitive import Seeds
from torchrules._rule.primitives.transpose import Variables, probed, transpose
from torchrules._rule.primitives.tripwire import tripwire
from torchrules._rule.reading.definition import Definition, Method
from torchrules._rule.record import Record
from torchrules._structures.dtypes import is_inexact
from torchrules._torch import eager, functorch
from torchrules._torch.functorch import ReverseLevel

_OPAQUE = "Write it in torch ops, calling an opaque rule for each part that must leave torch."


def vjp(call: Record, saved: Sequence[Tensor], cotangents: Seeds, needs: Sequence[bool]) -> Seeds:
    """The inputs' gradients, given the outputs' cotangents."""
    definition = call.definition
    derivation = _Derivation(call, saved, needs, cotangents)
    if definition.partials:
        assert cotangents[0] is not None
        partials = derivation.partials(definition.partials)
        return derivation.guarded(vjp_from_partials(call, partials, cotangents[0]), separately=True)
    if definition.vjp:
        return derivation.guarded(derivation.as_written(definition.vjp), separately=True)
    assert definition.jvp
    variables = [meta if need else None for meta, need in zip(call.input_metas, needs)]
    return derivation.guarded(derivation.transposed(definition.jvp, variables), separately=False)


def jvp(call: Record, saved: Sequence[Tensor], tangents: Seeds) -> Seeds:
    """The outputs' tangents, given the inputs'."""
    definition = call.definition
    variables = [meta if is_inexact(meta) else None for meta in call.result_metas[: call.output_count]]
    if not any(variables):
        return [None] * len(variables)
    derivation = _Derivation(call, saved, [tangent is not None for tangent in tangents], tangents)
    if definition.partials:
        partials = derivation.partials(definition.partials)
        return derivation.guarded(jvp_from_partials(call, partials, tangents), separately=False)
    if definition.jvp:
        return derivation.guarded(derivation.as_written(definition.jvp), separately=True)
    assert definition.vjp
    return derivation.guarded(derivation.transposed(definition.vjp, variables), separately=False)


class _Derivation:
    """A derivative that a tracer cannot follow works eagerly, so a traced graph runs it as an opaque one."""

    def __init__(self, call: Record, saved: Sequence[Tensor], needs: Sequence[bool], seeds: Seeds) -> None:
        self.call, self.saved, self.needs, self.seeds = call, saved, needs, seeds
        #: For each of the written method's results, the cuts that it depends on.
        self.cuts: list[list[Cut]] = []

    @property
    def given(self) -> list[Tensor]:
        return [*self.saved, *(seed for seed in self.seeds if seed is not None)]

    def partials(self, method: Method) -> list[Any]:
        self.method = method
        if not method.opaque:
            written = Written(self.call, method, self.saved, self.needs, self._watcher(None))
            try:
                partials = written.partials()
                self.cuts = written.cuts
                return partials
            except Untraceable:
                if not self.call.traced:
                    raise
        self._cut_everything(self.saved, len(self.needs))
        return opaque.partials(self.call, method, self.saved, self.needs)

    def as_written(self, method: Method) -> Seeds:
        self.method = method
        if not method.opaque:
            try:
                return self._linear(self.seeds, None)
            except Untraceable:
                if not self.call.traced:
                    raise
        results = opaque.as_written(self.call, method, self.saved, self.needs, self.seeds)
        self._cut_everything(self.given, len(results))
        return results

    def transposed(self, method: Method, variables: Variables) -> Seeds:
        self.method = method
        refusal = functools.partial(_not_linear, self.call.definition, method)
        if not method.opaque:
            return transpose(self._linear, variables, self.seeds, refusal)
        self._cut_everything(self.saved, 1)
        results = opaque.transposed(self.call, method, self.saved, self.needs, variables, self.seeds)
        return probed(lambda probe: self._linear(probe, None), variables, self.seeds, results, refusal)

    def guarded(self, results: Seeds, separately: bool) -> Seeds:
        """`results`, made to raise if they are differentiated through a cut.

        `separately` says that each depends only on the written method's result in the same place.
        """
        if not any(self.cuts) or not _may_be_differentiated(self.given):
            return results
        every = [cut for cuts in self.cuts for cut in cuts]
        wires: dict[tuple[int, ...], Tensor] = {}
        guarded = []
        for at, result in enumerate(results):
            reasons: dict[tuple[str, str], dict[int, Tensor]] = {}
            for cut in () if result is None else self.cuts[at] if separately else every:
                reasons.setdefault((cut.through, cut.fix), {})[id(cut.source)] = cut.source
            for reason, sources in reasons.items():
                key = tuple(sources)
                if key not in wires:
                    error = functools.partial(
                        _no_higher_derivative, self.call.definition, self.method, *reason
                    )
                    wires[key] = tripwire(self.call.name, list(sources.values()), error)
                assert result is not None
                result = result + wires[key].to(result.device, result.dtype)
            guarded.append(result)
        return guarded

    def _linear(self, seeds: Seeds, level: ReverseLevel | None) -> Seeds:
        call, method = self.call, self.method
        if method.opaque:
            return opaque.as_written(call, method, self.saved, self.needs, seeds)
        watcher = self._watcher(level)
        written = Written(call, method, self.saved, self.needs, watcher)
        results = written.vjp(seeds) if method.name == "vjp" else written.jvp(seeds)
        if watcher and watcher.blind_op:
            raise _not_linear(call.definition, method, f"it takes `{watcher.blind_op.strip('_=')}` of it")
        self.cuts = self.cuts or written.cuts  # A probe's cuts are no part of the result.
        return results

    def _watcher(self, level: ReverseLevel | None) -> CutWatcher | None:
        if level is None:
            call, method = self.call, self.method
            is_clean = not call.outcome.residuals and call.is_closed(method) and mentions_no_cut(method)
            if is_clean or not _may_be_differentiated(self.given):
                return None
        return CutWatcher(level)

    def _cut_everything(self, sources: Sequence[Tensor], count: int) -> None:
        self.cuts = [
            [Cut(source, "an opaque method", _OPAQUE) for source in sources if is_inexact(source)]
        ] * count


def _may_be_differentiated(tensors: Sequence[Tensor]) -> bool:
    if torch.is_grad_enabled() and any(map(functorch.requires_grad_anywhere, tensors)):
        return True
    return functorch.inside_jvp() or (
        eager.in_dual_level() and any(eager.has_tangent_anywhere(functorch.raw(tensor)) for tensor in tensors)
    )


def _not_linear(definition: Definition, method: Method, why: str) -> RuleError:
    mode, other = ("forward mode", "jvp") if method.name == "vjp" else ("reverse mode", "vjp")
    first = method.parameters[0].name
    return definition.error(
        method,
        f"must be linear in `{first}` for {mode} to be derived from it, but {why}.",
        f"Write `{other}` as well, or keep this rule out of {mode}.",
    )


def _no_higher_derivative(definition: Definition, method: Method, through: str, fix: str) -> RuleError:
    if definition.is_converted:
        return RuleError(
            f"from_function({definition.name}) has no higher derivatives, since nothing says what the values "
            "on its ctx depend on.\nWrite the Function as a Rule."
        )
    return definition.error(
        method, f"cannot be differentiated: a higher derivative would pass through {through}.", fix
    )
