"""Keeps samples of what custom backwards were given and returned, to compare with finite differences.

The comparing waits until the script is over, so that running a `forward` again cannot disturb it.
"""

import contextlib
import copy
import io
import warnings
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torchrules._torch.functorch import is_batched_anywhere, raw
from torchrules._torch.probes import Invisible, is_recording_program
from torchrules.diagnostics._record.facts import RuleFacts, Run
from torchrules.diagnostics._record.rules.finite_differences import compare
from torchrules.diagnostics._record.rules.sample import Sample
from torchrules.diagnostics._record.taps.counting import replaying, uncounted
from torchrules.diagnostics._record.taps.listener import Ending

#: The first runs of each backward are sampled, and after them ever fewer.
FIRST_SAMPLES = 6
MOST_SAMPLES = 24


@dataclass
class _Samples:
    calls: int = 0
    next_late: int = 2 * FIRST_SAMPLES
    kept: list[Sample] = field(default_factory=list)


class Replay:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._samples: dict[RuleFacts, _Samples] = {}
        self._waiting: weakref.WeakKeyDictionary[Any, Sample] = weakref.WeakKeyDictionary()

    def apply(
        self, rule: RuleFacts, cls: type, args: tuple[Any, ...], options: dict[str, Any]
    ) -> Ending | None:
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        if (
            replaying.depth
            or rule.whose == "torch"
            or is_recording_program()
            or any(map(is_batched_anywhere, tensors))
        ):
            return None
        if not torch.is_grad_enabled() or not any(tensor.requires_grad for tensor in tensors):
            return None
        samples = self._samples.setdefault(rule, _Samples())
        samples.calls += 1
        if samples.calls > FIRST_SAMPLES and len(samples.kept) >= 2:
            if samples.calls < samples.next_late or len(samples.kept) >= MOST_SAMPLES:
                return None
            samples.next_late = samples.calls * 3 // 2 + 1
        wanted = [isinstance(arg, Tensor) and arg.requires_grad for arg in args]
        sample = Sample(cls, _snapshot(args), options, wanted)

        def finish(result: Any, error: BaseException | None) -> None:
            outputs = result if isinstance(result, tuple) else (result,)
            node = next((o.grad_fn for o in outputs if isinstance(o, Tensor) and o.grad_fn is not None), None)
            if error is not None or node is None:
                return
            sample.outputs = _snapshot(outputs)
            if rule.is_rule:  # Its derivative is a pure function, which can simply run again.
                samples.kept.append(sample)
            elif isinstance(node, torch.autograd.function.BackwardCFunction):
                self._waiting[node] = sample

        return finish

    def derivative(self, rule: RuleFacts, node: Any, given: tuple[Any, ...]) -> Ending | None:
        sample = self._waiting.pop(node, None)
        if sample is None or len(self._samples[rule].kept) >= MOST_SAMPLES:
            return None
        if any(isinstance(each, Tensor) and is_batched_anywhere(each) for each in given):
            return None
        sample.cotangents = _snapshot(given)

        def finish(result: Any, error: BaseException | None) -> None:
            if error is None:
                # A write through `.data` leaves the version alone.
                rule.mutated_cotangent |= not all(
                    map(_is_unchanged, _snapshot(given), sample.cotangents or ())
                )
                sample.gradients = _snapshot(result if isinstance(result, tuple) else (result,))
                self._samples[rule].kept.append(sample)

        return finish

    def compare_all(self) -> None:
        waiting, self._samples = self._samples, {}
        for rule, samples in waiting.items():
            outcomes = []
            for sample in samples.kept:
                with _quietly():
                    outcomes.append(compare(sample, second_order=rule.built_graph))
            rule.comparisons += [comparison for outcome in outcomes for comparison in outcome or ()]
            if outcomes and all(outcome is None for outcome in outcomes):
                self._run.could_not_see(
                    f"whether {rule.name}'s backward matches finite differences: its forward did not give the "
                    "same result when run again; try `torchrules.testing.check` on fixed inputs"
                )


@contextlib.contextmanager
def _quietly() -> Any:
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with (
        uncounted(),
        torch.random.fork_rng(devices),
        warnings.catch_warnings(),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        warnings.simplefilter("ignore")
        yield


def _snapshot(items: Any) -> list[Any]:
    with Invisible():
        return [_copy_of(item) for item in items]


def _copy_of(item: Any) -> Any:
    if isinstance(item, Tensor):
        return raw(item).detach().clone()
    return copy.copy(item) if type(item) in (list, dict) else item


def _is_unchanged(now: Any, before: Any) -> bool:
    if not isinstance(now, Tensor) or now.layout is not torch.strided:
        return True
    with Invisible():
        return torch.allclose(now, before, rtol=0, atol=0, equal_nan=True)
