"""The common case, written out for one rule and one pattern of argument types.

It covers plain tensors in, one tensor out and a first-order backward, with all the general path's checks.
Whatever else it meets, it hands over to that path. The code itself is `specialised.py.jinja`.
"""

import functools
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jinja2
import torch
from torch import Tensor
from torch.autograd import forward_ad

from torchrules import _events
from torchrules._rule import forward, watching
from torchrules._rule.call import Call
from torchrules._rule.definition import Definition
from torchrules._rule.dispatch import adopt
from torchrules._rule.generated import execute
from torchrules._rule.invoke import changed_in_place, explain_failure
from torchrules._rule.nodes import make_attach, pulled_back
from torchrules._rule.record import ONE_TENSOR
from torchrules._rule.slots import CONSTANT_TYPES, Meta, Slot
from torchrules._rule.written import Needs, Written, vjp_from_partials
from torchrules._torch import eager, functorch
from torchrules._torch.reflection import traced_whole_or_not_at_all

_PLAIN = (Tensor, torch.nn.Parameter)
#: An option of these types is taken as it is. A tensor inside it is caught as a captured one.
_AS_IS = CONSTANT_TYPES | {tuple, torch.Size, types.FunctionType, types.BuiltinFunctionType}
_REAL = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})


def _is_common(definition: Definition, kinds: Sequence[type]) -> bool:
    inputs, options = kinds[: len(definition.inputs)], kinds[len(definition.inputs) :]
    return (
        not (
            definition.forward.may_write_unseen
            or definition.residuals
            or definition.packed_input
            or definition.packed_option
        )
        and any(
            kind in _PLAIN and name not in definition.nondifferentiable
            for name, kind in zip(definition.inputs, inputs)
        )
        and all(kind in _PLAIN or kind in CONSTANT_TYPES for kind in inputs)
        and all(kind in _AS_IS for kind in options)
    )


def specialise(
    definition: Definition,
    kinds: Sequence[type],
    attach: Callable[..., Any],
    general: Callable[..., Any],
    vetted: bool,
) -> Callable[..., Any]:
    """Until the rule is `vetted`, the code serves only calls without grad mode."""
    if not _is_common(definition, kinds):
        return general
    pattern = _Pattern(definition, kinds)
    handover = _Handover(definition, pattern, attach)
    source = _template().render(
        vars(pattern),
        arguments=definition.arguments,
        inputs=definition.inputs,
        options=definition.options,
        asked=definition.asked,
        elementwise=bool(definition.partials),
        vetted=vetted,
        VERSION=eager.VERSION_SOURCE,
        IS_VIEW=eager.IS_VIEW_SOURCE,
        DUAL_LEVEL=eager.DUAL_LEVEL_SOURCE,
    )
    namespace: dict[str, Any] = {
        "Tensor": Tensor,
        "REAL": _REAL,
        "events": _events,
        "watching": watching.anywhere,
        "forward_ad": forward_ad,
        "innermost": functorch.innermost,
        "unwrap_if_dead": functorch.unwrap_if_dead,
        "autocast_active": eager.autocast_active,
        "function_mode_active": eager.function_mode_active,
        "inference_enabled": torch.is_inference_mode_enabled,
        "jit_tracing": eager.jit_tracing,
        "shares_storage": eager.shares_storage,
        "grad_enabled": torch.is_grad_enabled,
        "is_broadcast": functools.lru_cache(maxsize=64)(forward.is_broadcast),
        "needs_of": functools.cache(handover.needs),
        "general": general,
        "handover": handover,
        "forward": definition.forward.function,
        "derivative": pattern.derivative and pattern.derivative.function,
    }
    execute(f"{definition.name}.apply", source, namespace)
    backward = traced_whole_or_not_at_all(namespace["backward"])
    namespace["attach"] = make_attach(
        definition.name, definition.rule, forward=namespace["record"], backward=backward
    )
    return traced_whole_or_not_at_all(namespace["apply"])  # type: ignore[no-any-return]


class _Pattern:
    """Which arguments are which, by name."""

    def __init__(self, definition: Definition, kinds: Sequence[type]) -> None:
        pairs = list(zip(definition.arguments, kinds))
        self.tensors = [name for name, kind in pairs if kind in _PLAIN]
        self.constants = [name for name, kind in pairs if kind not in _PLAIN]
        self.functions = [name for name, kind in pairs if kind is types.FunctionType]
        self.varied = [name for name in self.tensors if name not in definition.nondifferentiable]
        self.saved = [name for name in (*self.tensors, "out") if name in definition.asked]
        derivative = definition.partials or definition.vjp
        needs_copies = derivative and (derivative.may_write_unseen or derivative.reach.runs_autograd)
        #: `None` if every backward takes the general path.
        self.derivative = None if needs_copies else derivative


@functools.cache
def _template() -> jinja2.Template:
    text = Path(__file__).with_suffix(".py.jinja").read_text("utf-8")
    return jinja2.Environment(trim_blocks=True, lstrip_blocks=True).from_string(text)


class _Handover:
    """The generated code's ways into the general path."""

    def __init__(self, definition: Definition, pattern: _Pattern, attach: Callable[..., Any]) -> None:
        self.definition, self.pattern, self.attach = definition, pattern, attach

    def needs(self, wanted: tuple[bool, ...]) -> Needs:
        by_name = dict(zip(self.pattern.tensors, wanted[1:]))
        return Needs(
            self.definition.name, {name: by_name.get(name, False) for name in self.definition.inputs}
        )

    def forward_failed(self, error: RuntimeError) -> None:
        explain_failure(self.definition, self.definition.forward, error)

    def forward_changed(self, name: str) -> Exception:
        return changed_in_place(self.definition, self.definition.forward, name)

    def derivative_failed(self, error: RuntimeError) -> None:
        assert self.pattern.derivative
        explain_failure(self.definition, self.pattern.derivative, error)

    def derivative_changed(self, name: str) -> Exception:
        assert self.pattern.derivative
        return changed_in_place(self.definition, self.pattern.derivative, name)

    def finish_forward(self, returned: Any, inputs: list[Tensor], constants: list[Any]) -> Any:
        call = self._call(constants)
        bare = [tensor.detach() for tensor in inputs]
        results, outcome = forward.split(call, returned, self.definition.forward)
        if any(result.requires_grad for result in results):
            forward.find_capture(call, bare)
        call.conclude(bare, results, outcome)
        varied = [
            tensor if name in self.pattern.varied else b
            for name, tensor, b in zip(self.pattern.tensors, inputs, bare)
        ]
        tracked = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in varied)
        return outcome.out.build(adopt(call, varied, results, tracked))

    def backward(self, ctx: Any, saved: Sequence[Tensor], grad: Tensor) -> tuple[Any, ...]:
        return pulled_back(self._finished_call(ctx, grad), saved, [grad], ctx.needs_input_grad[1:])

    def finish_backward(self, ctx: Any, found: Any, grad: Tensor) -> tuple[Any, ...]:
        call, method = self._finished_call(ctx, grad), self.pattern.derivative
        assert method
        written = Written(call, method, (), ctx.needs_input_grad[1:], None)
        if method.name == "vjp":
            return None, *written.gradients_from(found)
        return None, *vjp_from_partials(call, written.partials_from(found), grad)

    def _call(self, constants: Sequence[Any]) -> Call:
        values, slots, count = iter(constants), [], 0
        for name in self.definition.arguments:
            is_tensor = name in self.pattern.tensors
            slots.append(
                Slot("tensor", count, count + 1)
                if is_tensor
                else Slot("constant", count, count, next(values))
            )
            count += is_tensor
        return Call(self.definition, self.attach, slots)

    def _finished_call(self, ctx: Any, grad: Tensor) -> Call:
        *facts, constants = ctx.facts
        call = self._call(constants)
        metas = [Meta(*facts[at : at + 3]) for at in range(0, len(facts), 3)]
        call.describe(metas, [Meta(grad.shape, grad.dtype, grad.device)], ONE_TENSOR)
        return call
