"""The common case, written out for one rule and one pattern of argument types.

It covers plain tensors in, one tensor out and a first-order backward, with all the general path's checks.
Whatever else it meets, it hands over to that path.
"""

import functools
import textwrap
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from torchrules import _events
from torchrules._rule import forward, watching
from torchrules._rule.call import Call
from torchrules._rule.definition import Definition, Method
from torchrules._rule.dispatch import adopt
from torchrules._rule.generated import execute
from torchrules._rule.invoke import changed_in_place, explain_failure
from torchrules._rule.nodes import make_function, pulled_back
from torchrules._rule.record import ONE_TENSOR
from torchrules._rule.slots import CONSTANT_TYPES, Meta, Slot
from torchrules._rule.written import Needs, Written, vjp_from_partials
from torchrules._torch import eager, functorch
from torchrules._torch.reflection import traced_whole_or_not_at_all

_PLAIN = (Tensor, torch.nn.Parameter)
#: An option of these types is taken as it is. A tensor inside it is caught as a captured one.
_AS_IS = CONSTANT_TYPES | {tuple, torch.Size, types.FunctionType, types.BuiltinFunctionType}
_REAL = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})

_UNUSUAL = (
    "events.observers or (watching and function_mode_active()) or innermost() is not None "
    f"or {eager.DUAL_LEVEL_SOURCE} or autocast_active()"
)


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
    source = _Source(definition, kinds, vetted)
    handover = _Handover(source, attach)
    derivative = source.derivative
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
        "derivative": derivative and derivative.function,
    }
    execute(f"{definition.name}.apply", source.text(), namespace)
    backward = traced_whole_or_not_at_all(namespace["backward"])
    function = make_function(definition.name, definition.rule, forward=namespace["record"], backward=backward)
    namespace["attach"] = eager.unchecked_apply(function)
    return traced_whole_or_not_at_all(namespace["apply"])  # type: ignore[no-any-return]


class _Source:
    """In the generated code the argument `x` is `x_arg`, which cannot clash with the code's own names."""

    def __init__(self, definition: Definition, kinds: Sequence[type], vetted: bool) -> None:
        self.definition, self.vetted = definition, vetted
        pairs = list(zip(definition.arguments, kinds))
        self.tensors = [name for name, kind in pairs if kind in _PLAIN]
        self.constants = [name for name, kind in pairs if kind not in _PLAIN]
        self.varied = [name for name in self.tensors if name not in definition.nondifferentiable]
        self.saved = [name for name in (*self.tensors, "out") if name in definition.asked]
        derivative = definition.partials or definition.vjp
        self.derivative = None if derivative is None or derivative.may_write_unseen else derivative

    def text(self) -> str:
        return "\n\n".join([self._apply(), self._record(), self._backward()])

    def _apply(self) -> str:
        definition, tensors = self.definition, self.tensors
        given = [f"{name}_bare" if name in tensors else f"{name}_arg" for name in definition.inputs]
        given += [f"{name}={name}_arg" for name in definition.options]
        arguments, inputs = _each("{}_arg", definition.arguments), _each("{}_arg", tensors)
        nodes = ", ".join(f"{name}_arg" if name in self.varied else f"{name}_bare" for name in tensors)
        surprises = ["type(out) is not Tensor", "out.requires_grad"]
        if definition.partials:
            shapes = _each("{}_shape", self.varied)
            is_single = len(self.varied) == 1
            surprises += [
                "out.dtype not in REAL",
                *(f"{name}_dtype not in REAL" for name in self.varied),
                f"out.shape != {shapes}" if is_single else f"not is_broadcast(out.shape, ({shapes}))",
            ]
        facts = _each("{0}_shape, {0}_dtype, {0}_bare.device", tensors)
        constants = "".join(f"{name}_arg, " for name in self.constants)
        return _function(
            f"apply({arguments})",
            "recording = grad_enabled()",
            f"if {'' if self.vetted else 'recording or '}{_UNUSUAL} or jit_tracing():",
            f"    return general({arguments})",
            *(f"{name}_arg = unwrap_if_dead({name}_arg)" for name in tensors),
            "# Detached (`.data` is the quickest way), with grad mode left on: if `out` requires grad, forward captured a tensor.",
            *(
                f"{name}_bare = {name}_arg.data if {name}_arg.requires_grad else {name}_arg"
                for name in tensors
            ),
            "counted = recording or not inference_enabled()",
            "try:",
            *(
                f"    {name}_version = counted and {eager.VERSION_SOURCE.format(name + '_bare')}"
                for name in tensors
            ),
            "except RuntimeError:  # An inference tensor, outside its mode.",
            f"    return general({arguments})",
            "try:",
            f"    out = forward({', '.join(given)})",
            "except RuntimeError as error:",
            "    handover.forward_failed(error)",
            "    raise",
            "if counted:",
            *_indented(_unchanged(tensors, "{}_bare", "forward_changed")),
            *(f"{name}_shape, {name}_dtype = {name}_bare.shape, {name}_bare.dtype" for name in tensors),
            f"if {_either(surprises)}:",
            f"    return handover.finish_forward(out, [{inputs}], [{_each('{}_arg', self.constants)}])",
            f"if {_each('shares_storage(out, {}_bare)', tensors, ' or ')}:",
            "    out = out.clone()",
            f"elif {eager.IS_VIEW_SOURCE.format('out')}:",
            "    out = out.detach()",
            f"if recording and ({_each('{}_arg.requires_grad', self.varied, ' or ')}):",
            f"    return attach((out, ({facts}, ({constants}))), {nodes})",
            "return out",
        )

    def _record(self) -> str:
        return _function(
            f"record(ctx, done, {_each('{}_arg', self.tensors)})",
            "out_arg, ctx.facts = done",
            *([f"ctx.save_for_backward({_each('{}_arg', self.saved)})"] if self.saved else []),
            "return out_arg",
        )

    def _backward(self) -> str:
        derivative = self.derivative
        start = ["saved = ctx.saved_tensors" if self.saved else "saved = ()"]
        if derivative is None:
            return _function("backward(ctx, grad)", *start, "return handover.backward(ctx, saved, grad)")
        checked = ["grad", *self.saved] if derivative.name == "vjp" else self.saved
        facts = _each("{0}_shape, {0}_dtype, _", self.tensors)
        return _function(
            "backward(ctx, grad_arg)",
            *start,
            f"if grad_enabled() or {_UNUSUAL}:",
            "    return handover.backward(ctx, saved, grad_arg)",
            *([f"{_each('{}_arg', self.saved)}, = saved"] if self.saved else []),
            f"{facts}, ({''.join(f'{name}_arg, ' for name in self.constants)}) = ctx.facts",
            *(f"{name}_version = {eager.VERSION_SOURCE.format(name + '_arg')}" for name in checked),
            "try:",
            f"    found = derivative({self._derivative_arguments(derivative)})",
            "except RuntimeError as error:",
            "    handover.derivative_failed(error)",
            "    raise",
            *_unchanged(checked, "{}_arg", "derivative_changed"),
            *self._usual_result(derivative),
            "return handover.finish_backward(ctx, found, grad_arg)",
        )

    def _derivative_arguments(self, derivative: Method) -> str:
        given = ["grad_arg"] if derivative.name == "vjp" else []
        for parameter in derivative.asks:
            value = "needs_of(ctx.needs_input_grad)" if parameter.name == "needs" else f"{parameter.name}_arg"
            given.append(f"{parameter.name}={value}" if parameter.kind is parameter.KEYWORD_ONLY else value)
        return ", ".join(given)

    def _usual_result(self, derivative: Method) -> list[str]:
        """Return at once if each wanted gradient is as it should be. Autograd sums a partial's broadcast."""
        inputs = self.definition.inputs
        if len(inputs) == 1:
            return [
                f"{inputs[0]}_found = found",
                *self._gradient(derivative, inputs[0]),
                f"if {inputs[0]}_fits:",
                f"    return None, {inputs[0]}_found",
            ]
        lines = [
            f"{_each('{}_found', inputs)} = found",
            f"_, {_each('{}_wanted', self.tensors)} = ctx.needs_input_grad",
        ]
        for name in self.varied:
            lines += [
                f"if {name}_wanted:",
                *_indented(self._gradient(derivative, name)),
                "else:",
                f"    {name}_found, {name}_fits = None, True",
            ]
        gradients = ", ".join(f"{name}_found" if name in self.varied else "None" for name in self.tensors)
        lines += [f"if {_each('{}_fits', self.varied, ' and ')}:", f"    return None, {gradients}"]
        return [f"if type(found) is tuple and len(found) == {len(inputs)}:", *_indented(lines)]

    def _gradient(self, derivative: Method, name: str) -> list[str]:
        found = f"{name}_found"
        if derivative.name == "vjp":
            return [
                f"{name}_fits = type({found}) is Tensor and {found}.shape == {name}_shape and {found}.dtype is {name}_dtype"
            ]
        return [
            f"if type({found}) is Tensor:",
            f"    {name}_fits = {found}.shape == grad_arg.shape and not {found}.is_complex()",
            f"    {found} = grad_arg * {found} if {name}_fits else None",
            "else:",
            f"    {name}_fits = type({found}) in (int, float) and {found} != 0",
            f"    {found} = grad_arg * {found} if {name}_fits and {found} != 1 else grad_arg",
        ]


def _each(template: str, names: Sequence[str], separator: str = ", ") -> str:
    return separator.join(template.format(name) for name in names)


def _either(conditions: list[str]) -> str:
    return "(\n    " + "\n    or ".join(conditions) + "\n)"


def _unchanged(names: Sequence[str], variable: str, complaint: str) -> list[str]:
    return [
        f"if {eager.VERSION_SOURCE.format(variable.format(name))} != {name}_version:\n    raise handover.{complaint}({name!r})"
        for name in names
    ]


def _indented(lines: Sequence[str]) -> list[str]:
    return [textwrap.indent(line, "    ") for line in lines]


def _function(header: str, *body: str) -> str:
    return "\n".join([f"def {header}:", *_indented(body), ""])


class _Handover:
    """The generated code's ways into the general path."""

    def __init__(self, source: _Source, attach: Callable[..., Any]) -> None:
        self.source, self.definition, self.attach = source, source.definition, attach

    def needs(self, wanted: tuple[bool, ...]) -> Needs:
        by_name = dict(zip(self.source.tensors, wanted[1:]))
        return Needs(
            self.definition.name, {name: by_name.get(name, False) for name in self.definition.inputs}
        )

    def forward_failed(self, error: RuntimeError) -> None:
        explain_failure(self.definition, self.definition.forward, error)

    def forward_changed(self, name: str) -> Exception:
        return changed_in_place(self.definition, self.definition.forward, name)

    def derivative_failed(self, error: RuntimeError) -> None:
        assert self.source.derivative
        explain_failure(self.definition, self.source.derivative, error)

    def derivative_changed(self, name: str) -> Exception:
        assert self.source.derivative
        return changed_in_place(self.definition, self.source.derivative, name)

    def finish_forward(self, returned: Any, inputs: list[Tensor], constants: list[Any]) -> Any:
        call = self._call(constants)
        bare = [tensor.detach() for tensor in inputs]
        results, outcome = forward.split(call, returned, self.definition.forward)
        if any(result.requires_grad for result in results):
            forward.find_capture(call, bare)
        call.conclude(bare, results, outcome)
        varied = [
            tensor if name in self.source.varied else b
            for name, tensor, b in zip(self.source.tensors, inputs, bare)
        ]
        tracked = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in varied)
        return outcome.out.build(adopt(call, varied, results, tracked))

    def backward(self, ctx: Any, saved: Sequence[Tensor], grad: Tensor) -> tuple[Any, ...]:
        return pulled_back(self._finished_call(ctx, grad), saved, [grad], ctx.needs_input_grad[1:])

    def finish_backward(self, ctx: Any, found: Any, grad: Tensor) -> tuple[Any, ...]:
        call, method = self._finished_call(ctx, grad), self.source.derivative
        assert method
        written = Written(call, method, (), ctx.needs_input_grad[1:], None)
        if method.name == "vjp":
            return None, *written.gradients_from(found)
        return None, *vjp_from_partials(call, written.partials_from(found), grad)

    def _call(self, constants: Sequence[Any]) -> Call:
        values, slots, count = iter(constants), [], 0
        for name in self.definition.arguments:
            is_tensor = name in self.source.tensors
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
