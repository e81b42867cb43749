"""Refuse a derivative that differentiates a module which, on the inputs that `forward` gave it, gives other results.

State, grad mode, a global hook, a mode, a patch or an uncounted write can each cause that, so values are compared.
"""

import functools
import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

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
from torchrules._torch.probes import Invisible, memory_of, unobserved

#: How many elements of each result are compared.
_SAMPLES = 32
#: An odd number whose powers mix bits, and whose multiples keep out of step with a tensor's rows.
_MIXER = 0x9E3779B1


@shown_as_rule_error
class OtherResults(RuleError):
    """A module has not given a derivative what it gave `forward`."""


class _Incomparable(Exception):
    """A call has a part whose value cannot be told."""


class _Form(NamedTuple):
    """All that two calls must share, apart from the hash of their inputs. A module's copy has the same."""

    cls: type
    weights: Hashable
    arguments: Hashable
    #: The module's flags and other tensors; or `None` if `forward` changes state, so that they cannot tell.
    settings: Hashable


class _Sampled(NamedTuple):
    """One call of a module."""

    bits: Tensor
    #: A few elements of each of its `results`; and in a derivative, then of each input.
    rows: Tensor
    results: int


class Evaluations:
    """The outermost calls of modules in one run of a method."""

    def __init__(self, run: MethodRun) -> None:
        self._call, self._method, self._run = run.call, run.method, weakref.proxy(run)
        self._thread = threading.get_ident()
        self._calls: dict[_Form, list[_Sampled]] = {}
        #: What a tensor stands for until it changes: the index of one of the rule's inputs, or the source of a clone.
        self._origins: dict[Hashable, Hashable] = {
            identity: run.places[at]
            for at, each in reversed(list(enumerate(run.given)))
            if run.is_input(at) and run.places[at] not in run.call.writable and (identity := _identity(each))
        }
        self._rounding = torch.finfo(torch.float32).eps  # Float64 models have parts in float32.

    def watch(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with after_module_calls(self._note):
            return function(*args, **kwargs)

    def see(self, op: Op, operands: list[Tensor], result: Any) -> None:
        """Take note of an op that has run."""
        for each in filter(is_inexact, tensors_in((result,))):
            self._rounding = max(self._rounding, rounding_of(each))
        if op.name == "clone" and (source := self._origin(operands[0])) is not None:
            self._origins[_identity(result)] = source

    def _origin(self, tensor: Tensor) -> Hashable:
        identity = _identity(tensor)
        return identity and self._origins.get(identity, identity)

    def _note(self, module: torch.nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        if is_dynamo_compiling() or threading.get_ident() != self._thread or self._run.inside_op:
            return
        if not _is_outermost():
            return
        is_forward = self._method.name == "forward"
        with unobserved():
            outputs = [each for each in tensors_in([_values_in(result)]) if is_inexact(each)]
            if not (outputs if is_forward else any(map(eager.is_tracked, outputs))):
                return
        inputs: list[Tensor] = []
        with Invisible(), functorch.Outside():
            try:
                form = self._form_of(module, (args, kwargs), inputs, outputs)
            except _Incomparable:
                return
            earlier = self._call.outcome.effects.evaluations
            form = form if is_forward or form in earlier else form._replace(settings=None)
            if is_forward or form in earlier:
                device = outputs[0].device
                bits = _hash([each for each in inputs if type(self._origin(each)) is not int], device)
                sizes = [] if is_forward else [each for each in inputs if is_inexact(each)]
                sampled = _Sampled(bits, _sample([*outputs, *sizes], device), len(outputs))
                self._calls.setdefault(form, []).append(sampled)

    def _form_of(
        self, module: torch.nn.Module, given: Any, inputs: list[Tensor], outputs: list[Tensor]
    ) -> _Form:
        """The form of one call. Its tensors are added to `inputs`."""
        parameters, others = members_of(module)
        weights = frozenset(map(self._origin, parameters))
        tensors = [self._origin(each) for each in others if isinstance(each, Tensor)]
        if not (weights or tensors) or None in weights:
            raise _Incomparable
        shapes = _without_values(given, inputs), *map(_laid_out, outputs)
        # One of the rule's own inputs is known by its index, and any other by its bits in the order of its memory.
        known = [
            at if type(at := self._origin(each)) is int else functorch.raw(each).stride() for each in inputs
        ]
        flags = (each for each in others if type(each) in ATOMS)
        return _Form(type(module), weights, (*shapes, *known), (*tensors, *flags))

    def recorded(self, has_state: bool) -> Mapping[Hashable, Evaluation]:
        """The calls that `forward` has made."""
        groups: dict[Hashable, list[_Sampled]] = {}
        for form, calls in self._calls.items():
            groups.setdefault(form._replace(settings=None) if has_state else form, []).extend(calls)
        with Invisible(), functorch.Outside():
            return {
                form: Evaluation(
                    torch.stack([each.bits for each in calls]),
                    torch.stack([each.rows for each in calls]),
                    self._rounding,
                )
                for form, calls in groups.items()
            }

    def check(self) -> None:
        """Raise if `forward` made one of these calls, and never got its result."""
        for form, calls in self._calls.items():
            then = self._call.outcome.effects.evaluations[form]
            tolerance = max(self._rounding, then.rounding) ** 0.5
            refusal = functools.partial(self._refusal, form.cls.__name__)
            with Invisible(), functorch.Outside():
                if doubtful := [each for each in calls if not _is_settled(then, each)]:
                    fault = torch.stack([_contradicts(then, each, tolerance) for each in doubtful])
                    refuse_if_any("evaluation", fault, refusal, [])

    def _refusal(self, name: str) -> RuleError:
        return blamed(
            self._method.function,
            f"{self._call.name}.{self._method.name} differentiates a {name} that gives other results than it gave "
            "forward, for the same inputs. It may depend on state that forward has advanced, on grad mode, on a hook, "
            "mode or patch that has ended, or on a tensor that has changed since.",
            "Have it compute the same in both, and update its state outside the rule. If the derivative is meant to "
            "differ, declare `surrogate = True`.",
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


def _without_values(value: Any, tensors: list[Tensor]) -> tuple[Any, ...]:
    """All of a value but the elements of its tensors, which are added to `tensors`."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return (_laid_out(value),)
    if isinstance(value, (tuple, list, dict)):
        return tuple(
            _without_values(each, tensors) for each in (value.items() if isinstance(value, dict) else value)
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


def _identity(tensor: Tensor) -> Hashable:
    """What tells a tensor's present values from any others without reading them; or `None`."""
    if (memory := memory_of(bare := functorch.raw(tensor))) is None:
        return None
    version = is_inexact(bare) and eager.version(bare)  # A batch norm counts its passes, and nothing else.
    return weakref.ref(memory), bare.storage_offset(), bare.shape, bare.stride(), version


def _hash(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    if not tensors:
        return torch.zeros((), dtype=torch.int64, device=device)
    bits = torch.cat([Checksum(functorch.raw(each)).sums.to(device, torch.int64) for each in tensors])
    return (bits * torch.full_like(bits, _MIXER).cumprod(0)).sum()


def _sample(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    rows = []
    for bare in map(functorch.raw, tensors):
        steps = torch.arange(0, _SAMPLES * _MIXER, _MIXER, device=bare.device)
        row = eager.plain(bare).take(steps % bare.numel())
        rows.append((row.real + row.imag if row.is_complex() else row).to(device, torch.float32))
    return torch.stack(rows)


def _is_settled(then: Evaluation, now: _Sampled) -> bool:
    """Whether the call is a new one, or repeats the last of `forward` exactly. Asking a device would stall it."""
    if not now.rows.is_cpu:
        return False
    if torch.equal(then.hashes[-1], now.bits):
        return torch.equal(then.samples[-1], now.rows[: now.results])
    return not (then.hashes == now.bits).any()


def _contradicts(then: Evaluation, now: _Sampled, tolerance: float) -> Tensor:
    is_same_call, sizes = then.hashes == now.bits, now.rows.abs().nan_to_num(0, 0).mean(-1, keepdim=True)
    # A residual at its root is all rounding, so the inputs' size counts too.
    bounds = tolerance * (sizes[: now.results] + sizes[now.results :].sum())
    differs = (then.samples - now.rows[: now.results]).abs() > bounds
    # Another kernel's rounding may flip a router's choice for a few elements.
    agrees = (differs.sum(-1) <= _SAMPLES // 4).all(-1)
    return is_same_call.any() & ~(is_same_call & agrees).any()
