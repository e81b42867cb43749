"""Run a derivative that the user wrote: hand it what it asks for, and project what it returns."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchrules._errors import RuleError
from torchrules._rule.general import projection
from torchrules._rule.general.invoke import changed_in_place, first_difference, independent, invoke, shielded
from torchrules._rule.guards import redraws
from torchrules._rule.guards.cuts import DETACH_UNSEEN, Cut, CutWatcher
from torchrules._rule.primitives.primitive import Seeds
from torchrules._rule.reading.definition import Method
from torchrules._rule.reading.slots import or_zeros
from torchrules._rule.record import Record
from torchrules._structures.matching import reading_gradient
from torchrules._torch.eager import dual_level_shared, versions
from torchrules._words import listing


class Needs:
    """`needs.x` is true when the gradient of the input `x` is wanted."""

    def __init__(self, rule: str, wanted: dict[str, bool]) -> None:
        vars(self).update(wanted, _Needs__rule=rule)

    def __getattr__(self, name: str) -> bool:
        if name.startswith("__"):
            raise AttributeError(name)
        known = listing(key for key in vars(self) if key != "_Needs__rule")
        raise RuleError(
            f"{self.__rule} reads `needs.{name}`, but has no such input.\nThe inputs are {known}."
        )


class Written:
    """One run of a written derivative. Afterwards `cuts` holds, for each result, the cuts that it depends on."""

    def __init__(
        self,
        call: Record,
        method: Method,
        saved: Sequence[Tensor],
        needs: Sequence[bool],
        watcher: CutWatcher | None,
    ) -> None:
        self.call, self.method, self.needs, self.watcher = call, method, needs, watcher
        self.saved = shielded(method, independent(saved) if method.reach.runs_autograd else saved)
        self.cuts: list[list[Cut]] = []

    def partials(self) -> list[Any]:
        return self.partials_from(self._invoke((), ()))

    def partials_from(self, returned: Any) -> list[Any]:
        call, method = self.call, self.method
        values = self._noting_cuts(projection.for_each_input(call, method, returned, self.needs))
        return [projection.partial_for(call, method, value, index) for index, value in enumerate(values)]

    def vjp(self, cotangents: Seeds) -> Seeds:
        call = self.call
        metas = call.result_metas[: call.output_count]
        cotangents = shielded(self.method, cotangents)
        filled = list(map(or_zeros, cotangents, metas))
        grad = call.outcome.out.build_seed(filled)
        if call.has_plain_arguments:
            return self.gradients_from(self._invoke([grad], filled))
        with reading_gradient(self.method.reach.runs_autograd):
            return self.gradients_from(self._invoke([grad], filled))

    def gradients_from(self, returned: Any) -> Seeds:
        call, method = self.call, self.method
        values = self._noting_cuts(projection.for_each_input(call, method, returned, self.needs))
        return [
            None if v is None else projection.gradient_for(call, method, v, at) for at, v in enumerate(values)
        ]

    def jvp(self, tangents: Seeds) -> Seeds:
        call, method = self.call, self.method
        filled = list(shielded(method, tangents))
        for index in call.differentiable():
            filled[index] = or_zeros(filled[index], call.input_metas[index])
        constant = call.definition.nondifferentiable
        pairs = zip(call.definition.inputs, call.slots)
        each = tuple([None if name in constant else slot.build_seed(filled) for name, slot in pairs])
        with dual_level_shared():
            returned = self._invoke([each[0] if len(each) == 1 else each], filled)
        values = self._noting_cuts(projection.for_each_output(call, method, returned))
        return [
            None if v is None else projection.tangent_for(call, method, v, at) for at, v in enumerate(values)
        ]

    def _noting_cuts(self, values: list[Any]) -> list[Any]:
        if self.watcher and self.watcher.cuts:
            self.cuts = [self.watcher.cuts_behind(value) for value in values]
        return values

    def _invoke(self, first: Sequence[Any], seeds: Seeds) -> Any:
        call, method = self.call, self.method
        inputs, results = spread_saved(call, self.saved)
        args, kwargs = list(first), {}
        for name, kind, default in method.bindings:
            value = self._value_of(name, inputs, results, default)
            if kind == "keyword":
                kwargs[name] = value
            elif kind == "keywords":
                kwargs.update(value)
            else:
                args += value if kind == "positionals" else [value]
        given = [*seeds, *self.saved]
        if self.watcher:
            self._tell_of_cuts(self.watcher, given, results)
        before = versions(given)
        dropout = None if call.traced or call.has_plain_arguments else redraws.active_dropout(call.slots)
        state = dropout and redraws.random_state()
        returned = invoke(call, method, args, kwargs, self.watcher)
        if dropout and state != redraws.random_state():
            raise redraws.redrawn(call, method, dropout)
        if before != (after := versions(given)):
            raise changed_by_derivative(call, method, len(seeds), first_difference(before, after))
        return returned

    def _tell_of_cuts(self, watcher: CutWatcher, given: Seeds, results: list[Any]) -> None:
        """Those that no op of the method will show."""
        outcome = self.call.outcome
        for name, slot in () if self.call.recompute else outcome.residuals:
            for tensor in results[slot.start : slot.stop]:
                watcher.add_residual(tensor, name)
        if outcome.plain:
            watcher.add_plain(list(self.saved), outcome.plain)
        for name in sorted(DETACH_UNSEEN & self.method.reach.names):
            watcher.add_unseen([tensor for tensor in given if tensor is not None], name)

    def _value_of(self, name: str, inputs: list[Any], results: list[Any], default: Any) -> Any:
        call, definition = self.call, self.call.definition
        if name == "out":
            return call.outcome.out.build(results)
        if name == "needs":
            pairs = zip(definition.inputs, call.slots)
            return Needs(call.name, {key: any(self.needs[slot.start : slot.stop]) for key, slot in pairs})
        if name in definition.arguments:
            return call.slots[definition.arguments.index(name)].build(inputs)
        return next((slot.build(results) for key, slot in call.outcome.residuals if key == name), default)


def changed_by_derivative(call: Record, method: Method, seed_count: int, changed: int) -> RuleError:
    """`changed` counts through the seeds, and then through the saved tensors."""
    if changed < seed_count:
        return changed_in_place(call.definition, method, method.parameters[0].name)
    paths = [*call.input_paths(), *call.result_paths()]
    return changed_in_place(call.definition, method, paths[call.kept[changed - seed_count]])


def spread_saved(call: Record, saved: Sequence[Tensor]) -> tuple[list[Any], list[Any]]:
    """The inputs and the results, with `None` for those that were not kept."""
    count = len(call.input_metas)
    every: list[Any] = [None] * (count + len(call.result_metas))
    for index, tensor in zip(call.kept, saved):
        every[index] = tensor
    return every[:count], every[count:]


def vjp_from_partials(call: Record, partials: list[Any], cotangent: Tensor) -> Seeds:
    gradients: list[Tensor | None] = []
    for partial, meta in zip(partials, call.input_metas):
        if partial is None or _is(partial, 0):
            gradients.append(None if partial is None else meta.zeros())
            continue
        if isinstance(partial, complex):
            partial = partial.conjugate()
        elif isinstance(partial, Tensor) and partial.is_complex():
            partial = partial.conj()
        term = cotangent if _is(partial, 1) else cotangent * partial
        gradients.append(
            projection.cast_like(term if term.shape == meta.shape else term.sum_to_size(meta.shape), meta)
        )
    return gradients


def jvp_from_partials(call: Record, partials: list[Any], tangents: Seeds) -> Seeds:
    meta = call.result_metas[0]
    total = None
    for partial, tangent in zip(partials, tangents):
        if tangent is not None and not _is(partial, 0):
            tangent = (
                tangent.to(torch.promote_types(tangent.dtype, meta.dtype))
                if tangent.dtype != meta.dtype
                else tangent
            )
            term = tangent if _is(partial, 1) else tangent * partial
            total = term if total is None else total + term
    return [meta.zeros() if total is None else projection.spread_like(total, meta)]


def _is(partial: Any, number: int) -> bool:
    # Asking a symbolic float would pin the compiled graph to its value.
    return type(partial) in (int, float, bool) and partial == number
