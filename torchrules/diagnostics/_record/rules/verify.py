"""`--verify`: samples what custom backwards are given and return, to compare with finite differences.

The comparing waits until the script is over, so that running a `forward` again cannot disturb it.
"""

import contextlib
import io
import warnings
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torchrules._rule.watching.draws import RandomState
from torchrules._torch.functorch import is_batched_anywhere
from torchrules._torch.probes import Invisible, is_capturing_stream, is_recording_program
from torchrules.diagnostics._record.facts import RuleFacts
from torchrules.diagnostics._record.patches.listener import Ending
from torchrules.diagnostics._record.patches.routine import replaying, uncounted
from torchrules.diagnostics._record.rules.comparison import (
    SampledCall,
    compare,
    results_of,
    snapshot,
    with_state_copied,
)
from torchrules.diagnostics._record.rules.tape import size_of

#: The first runs of each backward are sampled, and after them ever fewer.
FIRST_SAMPLES = 6
MOST_SAMPLES = 24
#: Each rule keeps one sample whatever its size. All the others together stay within this many bytes.
MOST_BYTES = 32 << 20
#: After this many samples that disagree, the rest would add nothing.
_ENOUGH_DISAGREEMENTS = 3


@dataclass
class _Samples:
    calls: int = 0
    next_late: int = 2 * FIRST_SAMPLES
    kept: list[SampledCall] = field(default_factory=list)


class Verifier:
    def __init__(self) -> None:
        self._bytes = 0
        self._samples: dict[RuleFacts, _Samples] = {}
        self._waiting: weakref.WeakKeyDictionary[Any, SampledCall] = weakref.WeakKeyDictionary()

    def apply(
        self, rule: RuleFacts, cls: type, args: tuple[Any, ...], options: dict[str, Any]
    ) -> Ending | None:
        """Sample the arguments and outputs of this call, if it is among those that are sampled."""
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        if (
            replaying.depth
            or not rule.is_worth_comparing
            or is_recording_program()
            or is_capturing_stream()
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
        size = 4 * sum(map(size_of, tensors))  # With results, cotangents and gradients.
        is_first = not samples.kept and all(each.cls is not cls for each in self._waiting.values())
        if not is_first and self._bytes + size > MOST_BYTES:
            return None
        self._bytes += size
        with Invisible():
            sample = SampledCall(cls, *with_state_copied(cls, snapshot(args), options), wanted)

        def finish(result: Any, error: BaseException | None) -> None:
            outputs = results_of(result)
            node = next((o.grad_fn for o in outputs if isinstance(o, Tensor) and o.grad_fn is not None), None)
            if error is not None or node is None:
                return
            sample.outputs = snapshot(outputs)
            sample.constants = frozenset(
                at for at, o in enumerate(outputs) if isinstance(o, Tensor) and not o.requires_grad
            )
            if rule.is_rule:  # Its derivative is a pure function, which can simply run again.
                samples.kept.append(sample)
            elif isinstance(node, torch.autograd.function.BackwardCFunction):
                self._waiting[node] = sample

        return finish

    def derivative(self, rule: RuleFacts, node: Any, given: tuple[Any, ...]) -> Ending | None:
        """Add the cotangents and gradients of a Function's backward to the sample of its call."""
        sample = self._waiting.pop(node, None)
        if sample is None or is_capturing_stream() or len(self._samples[rule].kept) >= MOST_SAMPLES:
            return None
        if any(isinstance(each, Tensor) and is_batched_anywhere(each) for each in given):
            return None
        sample.take_cotangents(given)

        def finish(result: Any, error: BaseException | None) -> None:
            if error is None:
                # A write through `.data` leaves the version alone.
                if not all(map(_is_unchanged, snapshot(given), sample.cotangents)):
                    rule.events.add("cotangent changed")
                sample.gradients = snapshot(results_of(result))
                self._samples[rule].kept.append(sample)

        return finish

    def compare_all(self) -> None:
        """Run the user's methods again on each sample, and put the verdicts in the rules' facts."""
        waiting, self._samples = self._samples, {}
        for rule, samples in waiting.items():
            disagreeing, is_first = 0, True
            for sample in samples.kept:
                with _quietly():
                    found = compare(sample, second_order=bool(rule.events["create_graph"]))
                if found is not None:
                    # The real methods tell more than their tapes did, so this replaces that verdict.
                    rule.comparisons = [*(() if is_first else rule.comparisons or ()), *found]
                    disagreeing, is_first = disagreeing + bool(found), False
                if disagreeing == _ENOUGH_DISAGREEMENTS:
                    break


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Let the user's code run again with no output, no count and no trace in any global generator."""
    with contextlib.ExitStack() as stack:
        stack.callback(RandomState().restore)
        for context in (uncounted(), torch.no_grad(), warnings.catch_warnings()):
            stack.enter_context(context)
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        warnings.simplefilter("ignore")
        yield


def _is_unchanged(now: Any, before: Any) -> bool:
    if not isinstance(now, Tensor) or now.layout is not torch.strided:
        return True
    with Invisible():
        return torch.allclose(now, before, rtol=0, atol=0, equal_nan=True)
