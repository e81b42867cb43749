"""Refuse a derivative that differentiates a module which, on the inputs that `forward` gave it, gives other results.

Grad mode, a global hook, a mode, a patch or an uncounted write can each cause that, so values are compared.
"""

import functools
import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torchrules._errors import RuleError
from torchrules._rule.primitives.deferred import refuse_if_any
from torchrules._rule.reading.blame import blamed, shown_as_rule_error
from torchrules._rule.reading.ops import Op, tensors_in
from torchrules._rule.reading.search import ATOMS
from torchrules._rule.record import Evaluation
from torchrules._rule.watching.memory import Checksum
from torchrules._rule.watching.run import MethodRun
from torchrules._structures.dtypes import is_inexact, rounding_of
from torchrules._torch import eager, functorch
from torchrules._torch.containers import MODULE_CALL, after_module_calls, members_of
from torchrules._torch.probes import Invisible, memory_of

#: How many elements of each result are compared.
_SAMPLES = 32
#: An odd number whose powers mix bits, and whose multiples keep out of step with a tensor's rows.
_MIXER = 0x9E3779B1


@shown_as_rule_error
class OtherResults(RuleError):
    """A module has not given a derivative what it gave `forward`."""


class _Incomparable(Exception):
    """A call has a part whose value cannot be told."""


class Evaluations:
    """The outermost calls of modules in one run of a method."""

    def __init__(self, run: MethodRun) -> None:
        self._call, self._method, self._run = run.call, run.method, weakref.proxy(run)
        self._thread = threading.get_ident()
        #: By all that two calls must share apart from the values of their inputs.
        self._calls: dict[Hashable, list[tuple[Tensor, Tensor]]] = {}
        #: The tensor that each clone stands for, as long as neither has changed.
        self._origins: dict[Hashable, Hashable] = {}
        self._rounding = torch.finfo(torch.float32).eps  # Float64 models have parts in float32.

    def watch(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with after_module_calls(self._note):
            return function(*args, **kwargs)

    def see(self, op: Op, operands: list[Tensor], result: Any) -> None:
        """Take note of an op that has run."""
        for each in filter(is_inexact, tensors_in((result,))):
            self._rounding = max(self._rounding, rounding_of(each))
        if op.name == "clone" and all(memory_of(functorch.raw(each)) for each in (*operands, result)):
            self._origins[self._identity(result)] = self._identity(operands[0])

    def _note(self, module: torch.nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        if is_dynamo_compiling() or threading.get_ident() != self._thread or self._run.inside_op:
            return
        if not _is_outermost():
            return
        inputs: list[Tensor] = []
        outputs = [each for each in tensors_in([_values_in(result)]) if is_inexact(each)]
        is_forward = self._method.name == "forward"
        if not (outputs if is_forward else any(map(eager.is_tracked, outputs))):
            return
        with Invisible(), functorch.Outside():
            try:
                form = self._state_of(module), _form_of((args, kwargs), inputs), *map(_laid_out, outputs)
            except _Incomparable:
                return
            if is_forward or form in self._call.outcome.effects.evaluations:
                self._calls.setdefault(form, []).append(_fingerprint(inputs, outputs))

    def _state_of(self, module: torch.nn.Module) -> Hashable:
        """What tells the module from another, and from itself with other weights or flags. A copy has the same."""
        members = [each for part in module.modules() for each in members_of(part)]
        tensors = [self._identity(each) for each in members if isinstance(each, Tensor)]
        if not tensors:
            raise _Incomparable
        return type(module), *tensors, *(each for each in members if type(each) in ATOMS)

    def _identity(self, tensor: Tensor) -> Hashable:
        if (memory := memory_of(bare := functorch.raw(tensor))) is None:
            raise _Incomparable
        version = is_inexact(bare) and eager.version(
            bare
        )  # A batch norm counts its passes, and nothing else.
        identity = weakref.ref(memory), bare.storage_offset(), bare.stride(), version
        return self._origins.get(identity, identity)

    def recorded(self) -> Mapping[Hashable, Evaluation]:
        with Invisible(), functorch.Outside():
            rows = {form: map(torch.stack, zip(*calls)) for form, calls in self._calls.items()}
            return {form: Evaluation(bits, samples, self._rounding) for form, (bits, samples) in rows.items()}

    def check(self) -> None:
        """Raise if `forward` made one of these calls, and never got its result."""
        for form, calls in self._calls.items():
            then = self._call.outcome.effects.evaluations[form]
            tolerance = max(self._rounding, then.rounding) ** 0.5
            with Invisible(), functorch.Outside():
                fault = torch.stack([_contradicts(then, *each, tolerance) for each in calls])
                name = form[0][0].__name__  # type: ignore[index]
                refuse_if_any("evaluation", fault, functools.partial(self._refusal, name), [])

    def _refusal(self, name: str) -> RuleError:
        return blamed(
            self._method.function,
            f"{self._call.name}.{self._method.name} differentiates a {name} that gives other results than it gave "
            "forward, for the same inputs. It may depend on grad mode, on a hook, mode or patch that has ended, or on "
            "a tensor that has changed since.",
            "Have it compute the same in both. If the derivative is meant to differ, declare `surrogate = True`.",
            OtherResults,
        )


def _is_outermost() -> bool:
    frame: Any = sys._getframe()
    calls = 0
    while frame is not None and calls < 2 and frame.f_code is not Evaluations.watch.__code__:
        calls, frame = calls + (frame.f_code is MODULE_CALL), frame.f_back
    return calls < 2


def _values_in(value: Any) -> Any:
    return list(value.values()) if isinstance(value, dict) else value


def _form_of(value: Any, tensors: list[Tensor]) -> tuple[Any, ...]:
    """All of a value but the elements of its tensors, which are added to `tensors`."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return _laid_out(value), functorch.raw(value).stride()
    if isinstance(value, (tuple, list, dict)):
        return tuple(
            _form_of(each, tensors) for each in (value.items() if isinstance(value, dict) else value)
        )
    if type(value) not in ATOMS:
        raise _Incomparable
    return type(value), value


def _laid_out(tensor: Tensor) -> Hashable:
    *wrappers, bare = functorch.layers(tensor)
    if not Checksum.can_cover(bare):
        raise _Incomparable
    batched = filter(functorch.is_batched, wrappers)
    dims = [functorch.unbatch(each, functorch.level_of(each))[1] for each in batched]
    return bare.shape, bare.dtype, bare.device, *dims


def _fingerprint(inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """A hash of the inputs' bits; and a row of elements for each output, then one of the inputs' sizes."""
    device = outputs[0].device
    inputs, outputs = ([functorch.raw(each) for each in tensors] for tensors in (inputs, outputs))
    steps = torch.arange(_SAMPLES, device=device) * _MIXER
    bits = torch.cat([steps[:0], *(Checksum(each).sums.to(device) for each in inputs)])

    def sample(tensor: Tensor) -> Tensor:
        found = eager.plain(tensor).take(steps.to(tensor.device) % tensor.numel())
        return (found.real + found.imag if found.is_complex() else found).to(device, torch.float32)

    rows = list(map(sample, outputs))
    sizes = sum((sample(each).abs() for each in filter(is_inexact, inputs)), torch.zeros_like(rows[0]))
    return (bits * torch.full_like(bits, _MIXER).cumprod(0)).sum(), torch.stack([*rows, sizes])


def _contradicts(then: Evaluation, bits: Tensor, samples: Tensor, tolerance: float) -> Tensor:
    is_same_call = then.hashes == bits
    if is_same_call.is_cpu and not is_same_call.any():
        return is_same_call.any()
    # A residual at its root is all rounding, so the inputs' size counts too.
    sizes = samples.abs().nan_to_num(0, 0).mean(-1, keepdim=True)
    differs = (then.samples - samples)[:, :-1].abs() > tolerance * (sizes[:-1] + sizes[-1])
    # Another kernel's rounding may flip a router's choice for a few elements.
    agrees = (differs.sum(-1) <= _SAMPLES // 4).all(-1)
    return is_same_call.any() & ~(is_same_call & agrees).any()
