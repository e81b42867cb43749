"""Compares one recorded run of a backward with finite differences of its forward."""

import contextlib
import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from torchrules._differences import DOUBLE, Tensors, differentiate, is_symmetric, precision
from torchrules._rule.base import Rule
from torchrules._rule.reading.slots import copy_of, with_copies
from torchrules._signatures import signature
from torchrules._structures.dtypes import is_inexact
from torchrules._torch.functorch import raw
from torchrules._torch.probes import Invisible
from torchrules.diagnostics._record.facts import Comparison, Mistake

#: Relative differences below the first are rounding. Below the second, they may be those of an iterative solver.
_TOLERANCE, _SLIGHT = 2e-3, 0.04
#: Jumps that are smaller than this share of the output are noise, such as a bisection's, and no quantiser's steps.
_NOISE = 1e-3
#: In a narrow dtype a mask may flip, which costs this many times the square root of the precision.
_ROOT_EPS = 5
#: Outputs are summed in this many groups before they are differenced, which bounds the memory.
_GROUPS = 32
#: Cotangents this much smaller are not clipped. A power of two scales them exactly.
_FAINT = 2.0**-20
#: Outside double precision, steps are this much longer.
_LONGER = 100
#: The step of `_quick_compare`, and the error that it allows in a slope, as a multiple of the precision.
_SHORT_STEP, _ROUNDINGS = 1e-7, 2

_Differenced = Callable[[Tensor], list[Any]]


@dataclass(eq=False)
class SampledCall:
    """One recorded run of a custom forward and backward."""

    cls: Any
    args: list[Any]
    options: dict[str, Any]
    wanted: list[bool]
    outputs: list[Any] = field(default_factory=list)
    cotangents: list[Any] = field(default_factory=list)
    gradients: list[Any] = field(default_factory=list)
    #: Whether every gradient could be compared.
    is_whole: bool = True
    #: Where each of `args` stood in the call, if not at its own position.
    positions: list[int] | None = None
    #: The coarsest precision inside forward, where that is known.
    eps: float = 0
    was_contiguous: bool = True
    #: The positions of the outputs that have no derivative.
    constants: frozenset[int] = frozenset()
    #: Forward ignores an array that it is given, which can then only be meant for backward.
    has_spare_input: bool = False
    #: Whether backward can run at other inputs than the recorded ones.
    reruns: ClassVar[bool] = True

    def take_cotangents(self, given: Sequence[Any]) -> None:
        self.cotangents = snapshot(given)
        dense = (each for each in given if isinstance(each, Tensor) and each.layout is torch.strided)
        self.was_contiguous = all(each.is_contiguous() for each in dense)

    def move_to_host(self) -> None:
        for name in ("args", "outputs", "cotangents", "gradients"):
            setattr(
                self, name, [each.cpu() if isinstance(each, Tensor) else each for each in getattr(self, name)]
            )

    def precision(self) -> float:
        return max(
            self.eps, *(torch.finfo(each.dtype).eps for each in (*self.args, *self.outputs) if is_float(each))
        )

    def run(self, args: list[Any]) -> list[Any]:
        """Run forward on copies of these arguments, and return its outputs."""
        copies = [arg.clone() if isinstance(arg, Tensor) else arg for arg in args]
        copies, options = with_state_copied(self.cls, copies, self.options)
        return results_of(self.cls.apply(*copies, **options))

    def pull(self, args: list[Any], scale: float = 1, *, create_graph: bool = False) -> list[Any]:
        """Run forward and backward again, with the cotangents scaled and the gradients scaled back."""
        inputs = [
            a.detach().requires_grad_() if w and not a.requires_grad else a for a, w in zip(args, self.wanted)
        ]
        with torch.enable_grad():
            pairs = [
                (o, g) for o, g in zip(self.run(inputs), self.cotangents) if is_float(g) and o.requires_grad
            ]
            outputs, cotangents = zip(*((out, scale * g.to(out.dtype)) for out, g in pairs))
            asked = [each for each, wanted in zip(inputs, self.wanted) if wanted]
            found = torch.autograd.grad(
                outputs, asked, cotangents, create_graph=create_graph, allow_unused=True
            )
            results = (None if each is None else each.to_dense() / scale for each in found)
            return [next(results) if wanted else None for wanted in self.wanted]


class _Unsettled(Exception):
    """Finite differences give no usable answer at this point."""


def compare(sample: SampledCall, *, second_order: bool) -> list[Comparison] | None:
    """The sample's disagreements with finite differences, or `None` if its forward cannot be differenced there."""
    generator = torch.Generator().manual_seed(0)
    tolerance = max(_TOLERANCE, _ROOT_EPS * math.sqrt(sample.precision()))
    for is_wide in (True, False):
        try:
            args = list(map(widen, sample.args)) if is_wide else sample.args
            first = sample.run(args)
            if not _close(first, sample.run(args), 1e-9) or not _close(
                first, sample.outputs, max(tolerance, _SLIGHT)
            ):
                continue
            del first
            if not sample.cotangents:
                sample.cotangents = [
                    _draw(out, generator) if is_float(out) and at not in sample.constants else None
                    for at, out in enumerate(sample.outputs)
                ]
                sample.gradients = sample.pull(sample.args)
            positions = [at for at, wanted in enumerate(sample.wanted) if wanted and args[at].numel()]
            trials = [_ArgumentCheck(sample, args, at, generator) for at in positions]
            found = [each for trial in trials if (each := trial.first_order(tolerance))]
            if second_order and not found:
                found = [each for trial in trials if (each := trial.second_order())]
        except Exception:  # The user's code may refuse another dtype or a nudged input, in any way.
            continue
        # A quantiser's scale is differentiated by the same convention as its input.
        for each in found:
            each.surrogate = sample.has_spare_input or any(other.surrogate for other in found)
            if sample.positions:
                each.argument = sample.positions[each.argument]
                each.detail = sample.positions[int(each.detail)] if each.mistake == "swapped" else each.detail
        return found if found or sample.is_whole else None
    return None


def compare_replay(sample: SampledCall) -> list[Comparison] | None:
    """Do as `compare` does for a taped sample, after a cheap first look that settles the usual cases."""
    try:
        verdict = _quick_compare(sample)
    except Exception:  # Some ops have no double precision.
        verdict = None
    if verdict is None:
        return compare(sample, second_order=False)
    return verdict if verdict or sample.is_whole else None


def _quick_compare(sample: SampledCall) -> list[Comparison] | None:
    """Compare along one short step in each argument. Return the verdict, or `None` if that leaves a doubt."""
    args, generator = list(map(widen, sample.args)), torch.Generator().manual_seed(0)
    centre = sample.run(args)
    used = [at for at, each in enumerate(sample.cotangents) if is_float(each) and each.count_nonzero()]
    if not used or not _close(centre, sample.outputs, max(_TOLERANCE, _ROUNDINGS * sample.precision())):
        return None
    is_doubtful = False
    for at, gradient in enumerate(sample.gradients):
        if gradient is None or not sample.wanted[at] or not args[at].numel():
            continue
        point = args[at]
        direction = torch.rand(point.shape, generator=generator, dtype=gradient.dtype, device="cpu")
        direction = direction.sub_(0.5).to(point)
        least, scale = _least_and_mean(point)
        if scale and not least:
            direction.mul_(point != 0)
        step = _SHORT_STEP * (scale or 1.0)
        moved = sample.run([*args[:at], torch.add(point, direction, alpha=step), *args[at + 1 :]])
        changes = [moved[out] - centre[out] for out in used]
        measured = sum(_inner(sample.cotangents[out], change) for change, out in zip(changes, used)) / step
        products = direction.conj_physical().mul_(widen(gradient)).real
        claimed, tolerance = float(products.sum()), max(_TOLERANCE, _ROUNDINGS * sample.precision())
        if not abs(claimed - measured) <= tolerance * float(products.norm()):
            is_identity = any(is_float(out) and torch.equal(out, point) for out in centre)
            if is_identity or not any(change.any() for change in changes):
                return [Comparison(1, at, claimed, measured, surrogate=True)]
            is_doubtful = True
    return None if is_doubtful else []


def _least_and_mean(tensor: Tensor) -> tuple[float, float]:
    sizes = tensor.abs()
    return float(sizes.min()), float(sizes.mean())


def _inner(left: Tensor, right: Tensor) -> float:
    return float((left.conj().to(right.dtype, copy=True).mul_(right)).real.sum())


def is_reproduced(sample: SampledCall) -> bool:
    """Whether backward, by itself, gives the gradients that it gave in the script."""
    try:
        return _close(sample.pull(sample.args), sample.gradients, _SLIGHT)
    except Exception:
        return False


class _ArgumentCheck:
    """Compares the gradient of one argument of a sample with finite differences in that argument."""

    def __init__(
        self, sample: SampledCall, args: list[Any], position: int, generator: torch.Generator
    ) -> None:
        self._sample, self._args, self._position, self._generator = sample, args, position, generator
        self._point: Tensor = args[position]
        self._scale = float(self._point.abs().mean()) or 1.0
        nudged = self._point + 1e-9 * self._direction()
        self._eps = max(map(precision, filter(is_float, (nudged, *self._forward(nudged)))))

    def first_order(self, tolerance: float) -> Comparison | None:
        """The disagreement of the recorded gradient, if there is one, with what kind of mistake it is."""
        sample, at = self._sample, self._position
        recorded = sample.gradients[at] if at < len(sample.gradients) else None
        if not isinstance(recorded, Tensor):
            return None
        gradient = recorded = recorded.to_dense().sum_to_size(self._point.shape)
        found = self._disagreement(self._forward, sample.cotangents, gradient, tolerance)
        if found is None and tolerance > _TOLERANCE and self._eps < DOUBLE and sample.reruns:
            gradient = sample.pull(self._args)[at]  # The formula can still be held to the usual standard.
            found = self._disagreement(self._forward, sample.cotangents, gradient)
        if found is None:
            return None
        if torch.equal(self._flattened(self._point), self._flattened(self._point + 100 * self._direction())):
            sample.is_whole = False  # Forward reads it by another way, as an adjoint does a module's weights.
            return None
        jump = max(map(self._jump, (0.5, -1, 2)))
        if self._eps < jump < _NOISE:
            self._eps = jump
            return self.first_order(tolerance)
        found.surrogate = jump >= _NOISE or self._is_flat_or_identity(gradient)
        if not found.surrogate:
            with contextlib.suppress(Exception):  # The disagreement stands, whatever a second run does.
                again, faint, opposite = (sample.pull(sample.args, scale)[at] for scale in (1, _FAINT, -1))
                found.stateful = sample.reruns and not _close([again], [recorded], max(tolerance, _SLIGHT))
                if _close([faint], [again], _SLIGHT):  # It scales with the cotangent, but may drop one sign.
                    found.surrogate = (
                        not _close([opposite], [again], _SLIGHT) and self._is_right_for_one_sign()
                    )
                else:
                    found.surrogate = not found.stateful and (
                        self._agrees(faint) or self._is_flat_or_identity(faint)
                    )
        if not (found.surrogate or found.is_slight):
            self._explain(found, gradient)
        return found

    def _explain(self, found: Comparison, gradient: Tensor) -> None:
        """Try the corrections that common mistakes call for, and name the first that makes the gradient right."""
        sample, at = self._sample, self._position
        cotangents, factor = sample.cotangents, found.claimed / found.measured if found.measured else 0

        def pulled(change: Callable[[Tensor], Tensor]) -> Tensor:
            changed = [change(each) if is_float(each) else each for each in cotangents]
            result: Tensor = replace(sample, cotangents=changed).pull(sample.args)[at]
            return result

        corrections: list[tuple[Mistake, float, Callable[[], Tensor]]] = [
            ("sign", 0, lambda: -gradient),
            ("factor", factor, lambda: gradient / factor),
            *(
                ("swapped", other, lambda each=each: each)
                for other, each in enumerate(sample.gradients)
                if other != at
            ),
            ("axis", 0, lambda: gradient.mT),
            ("axis", 0, lambda: pulled(lambda each: each.mT.contiguous())),
            ("axis", 0, lambda: pulled(lambda each: each.mT.contiguous()).mT),
        ]
        if gradient.is_complex():
            corrections.append(("conjugate", 0, lambda: pulled(Tensor.conj_physical).conj()))
        if not sample.was_contiguous:
            corrections.append(("layout", 0, lambda: pulled(Tensor.contiguous)))
        with contextlib.suppress(Exception):
            ones = [torch.ones_like(each) if is_float(each) else each for each in cotangents]
            if not self._disagreement(self._forward, ones, gradient, _SLIGHT):
                found.mistake = "cotangent"
                return
        for mistake, detail, corrected in corrections:
            with contextlib.suppress(Exception):  # A correction may not fit these shapes, or not run.
                if (candidate := corrected()).shape == gradient.shape and self._agrees(candidate):
                    found.mistake, found.detail, found.stateful = mistake, detail, False
                    return

    def second_order(self) -> Comparison | None:
        """The disagreement of backward's own derivative with finite differences of backward, if there is one."""
        point = self._point.detach().requires_grad_()
        with torch.enable_grad():
            gradients = self._sample.pull(self._with(point), create_graph=True)
            weights = [None if each is None else _draw(each, self._generator) for each in gradients]
            live = [(each, w) for each, w in zip(gradients, weights) if w is not None and each.requires_grad]
            outputs, seeds = zip(*live) if live else ([point], [torch.zeros_like(point)])
            (claimed,) = torch.autograd.grad(outputs, point, seeds, materialize_grads=True)
        found = self._disagreement(
            lambda moved: self._sample.pull(self._with(moved)), weights, claimed, _SLIGHT
        )
        return found and replace(found, order=2)

    def _is_right_for_one_sign(self) -> bool:
        """Whether backward is right for positive cotangents, as guided backpropagation is."""
        positive = [each.abs() if is_float(each) else each for each in self._sample.cotangents]
        gradient = replace(self._sample, cotangents=positive).pull(self._args)[self._position]
        return not self._disagreement(self._forward, positive, gradient, _SLIGHT)

    def _is_flat_or_identity(self, gradient: Tensor) -> bool:
        """Whether forward is flat, wholly or just where the gradient differs, or is the identity."""
        point, step = self._point, max(1e-4, 100 * self._eps)
        here, near = (self._forward(each) for each in (point, point + step * self._direction()))
        pairs = [(a, b) for a, b in zip(here, near) if is_float(a)]
        if all(torch.equal(*pair) for pair in pairs):
            return True
        for out, moved in (pair for pair in pairs if pair[0].numel() == point.numel()):
            if torch.equal(out.reshape(point.shape).to(point.dtype), point):
                return True
            sloped = (out != moved).reshape(point.shape)
            if not sloped.all() and self._agrees(gradient, sloped):
                return True
        return False

    def _jump(self, reach: float) -> float:
        """The relative size of a nearby jump in forward, or 0. Bisection does not shrink a jump."""
        ends = [self._point, self._point + reach * self._direction()]
        values, gaps = list(map(self._flattened, ends)), []
        for _ in range(40 if self._eps < DOUBLE else 18):
            middle = (ends[0] + ends[1]) / 2
            value = self._flattened(middle)
            left, right = (float((value - end).abs().max()) for end in values)
            ends[left >= right], values[left >= right] = middle, value
            gaps.append(max(left, right))
        jump = gaps[-1] / max(float(end.abs().max()) for end in values) if gaps[-1] else 0
        return jump if gaps[-5] / 2 < gaps[-1] < 2 * gaps[-5] and jump > 100 * self._eps else 0

    def _agrees(self, gradient: Tensor, where: Tensor | None = None) -> bool:
        return not self._disagreement(self._forward, self._sample.cotangents, gradient, _SLIGHT, where)

    def _disagreement(
        self,
        function: _Differenced,
        weights: list[Any],
        gradient: Tensor,
        tolerance: float = _TOLERANCE,
        where: Tensor | None = None,
    ) -> Comparison | None:
        """The claimed and measured slopes, if they differ along at least two of four directions."""

        def grouped(moved: Tensors) -> list[Tensor]:
            pairs = [(a, b) for a, b in zip(function(moved[0]), weights) if is_float(a) and is_float(b)]
            terms = ((widen(a.detach().cpu()) * b.cpu().conj()).real.flatten() for a, b in pairs)
            return [torch.cat([torch.stack([part.sum() for part in each.chunk(_GROUPS)]) for each in terms])]

        size = sum(each.numel() for each in weights if is_float(each))
        eps, length = self._eps * math.sqrt(1 + size / _GROUPS), 1 if self._eps < DOUBLE else _LONGER
        right, wrong = 0, []
        # Along the gradient's own signs, a wrong factor shows at its true size.
        for along in (gradient, None, None, None):
            direction = self._direction(along).mul_(length if where is None else length * where)
            (slope,) = differentiate(grouped, [self._point], [direction], eps)
            products = (gradient * direction.conj()).real
            claimed, measured = float(products.sum()), float(slope.value.sum())
            typical = max(float(products.norm()), float(slope.value.norm()), abs(measured))
            error, difference = 2 * float(slope.error.norm()), abs(claimed - measured)
            if difference <= tolerance * typical + error:
                right += error <= max(0.3, tolerance) * typical or not claimed
            elif not slope.kink.any() and math.isfinite(difference):
                wrong.append(((difference - error) / typical, claimed / length, measured / length))
            if right > 2 or (right == 2 and not wrong):
                return None
        if len(wrong) < 2:
            if not right:
                raise _Unsettled
            return None
        size_of_error = max(wrong[0][0], math.sqrt(sum(each[0] ** 2 for each in wrong) / 4))
        return Comparison(1, self._position, *max(wrong)[1:], is_slight=size_of_error < _SLIGHT)

    def _direction(self, along: Tensor | None = None) -> Tensor:
        """A random direction of the argument's own scale, with the signs of `along` if that is given."""
        point = self._point
        direction = _draw(point, self._generator).mul_(self._scale)
        if along is not None and along.any():
            direction = direction.abs() * along.sgn()
        if is_symmetric(point):
            return (direction + direction.mH) / 2
        return direction.mul_(point != 0) if point.any() else direction  # Exact zeros are where kinks are.

    def _with(self, point: Tensor) -> list[Any]:
        return [*self._args[: self._position], point, *self._args[self._position + 1 :]]

    def _forward(self, point: Tensor) -> list[Any]:
        return self._sample.run(self._with(point))

    def _flattened(self, point: Tensor) -> Tensor:
        try:
            return torch.cat([out.flatten() for out in self._forward(point) if is_float(out)])
        except Exception:  # It has left the domain, which is no jump.
            return point.new_full((1,), math.nan)


def _close(left: list[Any], right: list[Any], tolerance: float) -> bool:
    pairs = ((widen(a.cpu()), widen(b.cpu())) for a, b in zip(left, right) if is_float(a) and b is not None)
    return all(float((a - b).abs().sum()) <= tolerance * float(b.abs().sum()) for a, b in pairs)


def _draw(like: Tensor, generator: torch.Generator) -> Tensor:
    return torch.randn(like.shape, dtype=like.dtype, generator=generator, device="cpu").to(like.device)


def results_of(returned: Any) -> list[Any]:
    """The results of a `forward` or a `backward`, which returns one as it is and several as a tuple."""
    return list(returned) if isinstance(returned, tuple) else [returned]


def is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and is_inexact(value)


def widen(value: Any) -> Any:
    """A floating-point tensor in double precision. Any other value stays as it is."""
    return value.to(torch.complex128 if value.is_complex() else torch.float64) if is_float(value) else value


def with_state_copied(cls: Any, args: list[Any], options: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """The arguments, with copies in place of the state that a rule declares it changes."""
    if not getattr(cls, "mutates", ()) or not issubclass(cls, Rule):
        return args, options
    changed = cls._runner.definition.mutates
    names = [*signature(cls.apply).parameters, *[""] * len(args)]
    return (
        [
            copy_of(arg) if name in changed and not isinstance(arg, Tensor) else arg
            for name, arg in zip(names, args)
        ],
        with_copies(options, changed),
    )


def snapshot(items: Any) -> list[Any]:
    """Copies of these tensors, lists and dicts that the script cannot change."""
    with Invisible():
        return [_copy_of(item) for item in items]


def _copy_of(item: Any) -> Any:
    if isinstance(item, Tensor):
        return raw(item).detach().clone()
    return copy.copy(item) if type(item) in (list, dict) else item
