"""Generated code's ways into the general path, for whatever it meets and does not cover."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchrules._errors import RuleError
from torchrules._rule.general import forward
from torchrules._rule.general.call import Call
from torchrules._rule.general.invoke import changed_in_place, explain_failure, first_difference
from torchrules._rule.general.written import Needs, Written, changed_by_derivative, vjp_from_partials
from torchrules._rule.generated.pattern import Pattern
from torchrules._rule.primitives import autocast
from torchrules._rule.primitives.dispatch import adopt
from torchrules._rule.primitives.nodes import pulled_back
from torchrules._rule.primitives.primitive import Seeds
from torchrules._rule.reading.definition import Definition
from torchrules._rule.reading.mistakes import check_residuals
from torchrules._rule.reading.slots import Meta, Slot, meta_of
from torchrules._torch.compiler import tracing
from torchrules._torch.functorch import is_legacy_batched

Versions = Sequence[int]


class Handover:
    def __init__(self, definition: Definition, pattern: Pattern, attach: Callable[..., Any]) -> None:
        self.definition, self.pattern, self.attach = definition, pattern, attach

    def needs(self, wanted: tuple[bool, ...]) -> Needs:
        by_name = dict(zip(self.pattern.tensors, wanted[1:]))
        return Needs(
            self.definition.name, {name: by_name.get(name, False) for name in self.definition.inputs}
        )

    def can_run_opaque(self, *tensors: Tensor) -> bool:
        """Whether `forward` needs no watching, and these have values that can be copied for it."""
        for tensor in tensors:
            if not tensor.is_cpu or is_legacy_batched(tensor):
                return False
        return self.definition.forward.reach.finds_no_tensor() and not tracing()

    def keeps_as_before(self, *names: str) -> bool:
        check_residuals(self.definition, names)
        return set(self.definition.residuals) <= set(names)

    def forward_failed(self, error: RuntimeError) -> None:
        explain_failure(self.definition, self.definition.forward, error)

    def forward_changed(self, before: Versions, after: Versions) -> RuleError:
        name = self.pattern.tensors[first_difference(before, after)]
        return changed_in_place(self.definition, self.definition.forward, name)

    def finish_forward(self, returned: Any, inputs: list[Tensor], constants: list[Any]) -> Any:
        call = self._call(constants)
        call.autocast = autocast.state()
        bare = [tensor.detach() for tensor in inputs]
        results = call.conclude(bare, *forward.examine(call, bare, returned, None))
        pairs = zip(self.pattern.tensors, inputs, bare)
        varied = [tensor if name in self.pattern.varied else constant for name, tensor, constant in pairs]
        tracked = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in varied)
        return call.outcome.out.build(adopt(call, varied, results, tracked))

    def backward(self, ctx: Any, saved: Sequence[Tensor], cotangents: Seeds) -> tuple[Any, ...]:
        if all(cotangent is None for cotangent in cotangents):
            return (None,) * len(ctx.needs_input_grad)
        call = self._finished_call(ctx, saved, cotangents[0])
        return pulled_back(call, saved, cotangents, ctx.needs_input_grad[1:])

    def derivative_failed(self, error: RuntimeError) -> None:
        assert self.pattern.derivative
        explain_failure(self.definition, self.pattern.derivative, error)

    def derivative_changed(
        self, ctx: Any, saved: Sequence[Tensor], grad: Any, before: Versions, after: Versions
    ) -> RuleError:
        """The versions are those of the cotangents that it was given, and then of `saved`."""
        assert self.pattern.derivative
        call, changed = self._finished_call(ctx, saved, grad), first_difference(before, after)
        return changed_by_derivative(call, self.pattern.derivative, len(before) - len(saved), changed)

    def finish_backward(self, ctx: Any, saved: Sequence[Tensor], grad: Any, found: Any) -> tuple[Any, ...]:
        call, method = self._finished_call(ctx, saved, grad), self.pattern.derivative
        assert method
        written = Written(call, method, (), ctx.needs_input_grad[1:], None)
        if method.name == "vjp":
            return None, *written.gradients_from(found)
        return None, *vjp_from_partials(call, written.partials_from(found), grad)

    def _call(self, constants: Sequence[Any]) -> Call:
        values, slots, count = iter(constants), [], 0
        for name in self.definition.arguments:
            if name in self.pattern.tensors:
                slots.append(Slot("tensor", count, count + 1))
                count += 1
            else:
                slots.append(Slot("constant", count, count, next(values)))
        return Call(self.definition, self.attach, slots)

    def _finished_call(self, ctx: Any, saved: Sequence[Tensor], grad: Any) -> Call:
        *of_inputs, constants, of_outputs, autocast_state = ctx.facts
        call = self._call(constants)
        call.autocast = autocast_state or ()
        residuals = saved[len(saved) - len(self.pattern.residuals) :]
        inputs = zip(of_inputs[0::3], of_inputs[1::3], of_inputs[2::3])
        devices = (tensor.device for tensor in saved)
        call.describe(
            [Meta(shape, dtype, device or next(devices)) for shape, dtype, device in inputs],
            [meta_of(grad)] if self.pattern.is_single else [*of_outputs, *map(meta_of, residuals)],
            self.pattern.outcome,
        )
        return call
