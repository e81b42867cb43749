"""One application of a rule, as a primitive."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from torchrules import _events
from torchrules._errors import RuleError
from torchrules._rule.general import derive, forward, recompute
from torchrules._rule.general.host import Task, on_host
from torchrules._rule.general.written_vmap import run_written_vmap
from torchrules._rule.guards import leftovers
from torchrules._rule.primitives.ambient import refusing_ambient
from torchrules._rule.primitives.announce import announced
from torchrules._rule.primitives.deferred import fail_when_run
from torchrules._rule.primitives.primitive import Seeds
from torchrules._rule.primitives.watching import here
from torchrules._rule.reading.definition import Definition
from torchrules._rule.reading.slots import Meta, Slot, meta_of
from torchrules._rule.record import Outcome, Record
from torchrules._structures.dtypes import is_inexact
from torchrules._torch import functorch
from torchrules._torch.compiler import real_tensors_allowed, tracing


class Call(Record):
    def __init__(self, definition: Definition, attach: Callable[..., Any], slots: Sequence[Slot]) -> None:
        super().__init__(definition, slots)
        self.attach = attach
        self.quiet = here.quiet
        self.grad_enabled = torch.is_grad_enabled()
        #: Whether to watch each op of `forward` for captured tensors.
        self.watch = False
        #: The options' tensors that `forward` must not use, because they need a gradient.
        self.forbidden: Sequence[int] = ()
        self.differentiated = False
        #: Makes a context for the runs that are still to come. An `override` sets it.
        self.surround: Callable[[], AbstractContextManager[Any]] | None = None

    def run(self, mode: _events.Mode, work: Callable[[], Seeds]) -> Seeds:
        if _events.observers and not self.quiet:
            work = functools.partial(announced, self.definition.public_rule, mode, work)
        if not self.traced and self.surround is None:
            return work()
        with (self.surround or nullcontext)(), real_tensors_allowed() if self.traced else nullcontext():
            return work()

    def will_differentiate(self) -> None:
        self.differentiated = True

    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        definition = self.definition
        is_mapped = "vmap" in definition.methods and functorch.innermost() is not None
        found = self._by_written_vmap(inputs) if is_mapped else None
        if found is None and definition.forward.opaque:
            found = self._on_host(inputs)
        elif found is None:
            found = forward.compute(self, self.watch, self.grad_enabled, self.forbidden, inputs)
        return self.conclude(inputs, *found)

    def _on_host(self, inputs: Sequence[Tensor]) -> tuple[list[Tensor], Outcome]:
        definition = self.definition
        run = functools.partial(forward.compute, self, self.watch, self.grad_enabled, self.forbidden)
        job = refusing_ambient(run, f"{self.name}.forward") if self.traced else run
        elementwise = self.differentiable() if definition.partials and not definition.residuals else ()
        task = Task(definition, definition.forward, job, elementwise, definition.random)
        return on_host(task, inputs, lambda: forward.predict(self, inputs))

    def batch_by_hand(self, inputs: Sequence[Tensor]) -> list[Tensor] | None:
        method = self.definition.methods.get("vmap")
        if method is None or not method.applies_a_rule:
            return None
        found = self._by_written_vmap(inputs)
        return found and self.conclude(inputs, *found)

    def _by_written_vmap(self, inputs: Sequence[Tensor]) -> tuple[list[Tensor], Outcome] | None:
        definition = self.definition
        method = definition.methods.get("vmap")
        if method is None or (definition.residuals and self.differentiated):
            return None  # Only `forward` gives residuals.
        is_opaque = method.opaque or (definition.forward.opaque and not method.applies_a_rule)
        if is_opaque and (tracing() or functorch.depth() > 1):
            return None
        return run_written_vmap(self, method, inputs)

    def conclude(self, inputs: Sequence[Tensor], results: list[Tensor], outcome: Outcome) -> list[Tensor]:
        self.describe(list(map(meta_of, inputs)), list(map(meta_of, results)), outcome)
        if self.definition.partials:
            forward.check_elementwise(self)
        return results

    def describe(self, input_metas: list[Meta], result_metas: list[Meta], outcome: Outcome) -> None:
        definition, count = self.definition, len(input_metas)
        self.input_metas, self.result_metas, self.outcome = input_metas, result_metas, outcome
        self.output_count = outcome.out.stop
        kept: list[int] = []
        for name, slot in zip(definition.arguments, self.slots):
            if definition.saves(name, outcome.residuals):
                kept += range(slot.start, slot.stop)
        first = 0 if "out" in definition.asked else self.output_count
        self.kept = [*kept, *range(count + first, count + len(result_metas))]

    def vjp(self, saved: Sequence[Tensor], cotangents: Seeds, needs: Sequence[bool]) -> Seeds:
        of_outputs, of_residuals = cotangents[: self.output_count], cotangents[self.output_count :]
        gradients: Seeds = [None] * len(needs)
        try:
            if not of_residuals or any(cotangent is not None for cotangent in of_outputs):
                gradients = derive.vjp(self, saved, of_outputs, needs)
        except RuleError as error:
            metas = [meta if need else None for meta, need in zip(self.input_metas, needs)]
            gradients = _postponed(error, cotangents, metas)
        if of_residuals and any(cotangent is not None for cotangent in of_residuals):
            through = recompute.vjp if self.recompute else _tripped
            pairs = zip(gradients, through(self, saved, of_residuals, needs))
            gradients = [a if b is None else b if a is None else a + b for a, b in pairs]
        return leftovers.refuse_gradients(self, self.unlinked, gradients) if self.unlinked else gradients

    def jvp(self, saved: Sequence[Tensor], tangents: Seeds) -> Seeds:
        metas = [meta if is_inexact(meta) else None for meta in self.result_metas]
        try:
            found = derive.jvp(self, saved, tangents)
        except RuleError as error:
            found = _postponed(error, tangents, metas[: self.output_count])
        if self.recompute and self.outcome.residuals:
            return [*found, *recompute.jvp(self, saved, tangents)]
        # These zeros are never used as values. They let a tripwire tell that a residual is being differentiated.
        return [*found, *(meta and meta.zeros() for meta in metas[self.output_count :])]


def _tripped(call: Record, saved: Sequence[Tensor], cotangents: Seeds, needs: Sequence[bool]) -> Seeds:
    """These cotangents are the zeros of a traced tripwire. If nothing used them, its error would be dropped."""
    zero = sum(cotangent.real.sum() for cotangent in cotangents if cotangent is not None)
    return [meta.zeros() + zero if need else None for meta, need in zip(call.input_metas, needs)]


def _postponed(error: RuleError, seeds: Seeds, metas: Sequence[Meta | None]) -> Seeds:
    if not tracing():
        raise error
    witness = next(seed for seed in seeds if seed is not None)
    return fail_when_run(error, witness, [meta and meta.zeros() for meta in metas])
