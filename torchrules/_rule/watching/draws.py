"""Seeing and repeating random draws, by the states of the generators."""

import ctypes
import pickle
import random
import sys
import uuid
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torchrules._rule.reading.failures import Untraceable
from torchrules._rule.reading.places import Generator
from torchrules._rule.reading.reach import Reach
from torchrules._rule.watching.checkpoints import is_checkpointed, open_logs, recomputation
from torchrules._rule.watching.run import MethodRun
from torchrules._torch import functorch, replays
from torchrules._torch.compiler import tracing
from torchrules._torch.probes import is_capturing_stream, unobserved

#: A torch generator; a device, for its default one; or one of Python's or NumPy's.
Source = Any
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")


def sources_for(tensors: Iterable[Tensor | None], kwargs: Mapping[str, Any]) -> list[Source]:
    """The torch generators that an op on these tensors may draw from."""
    if isinstance(generator := kwargs.get("generator"), torch.Generator):
        return readable([generator])
    devices = {tensor.device for tensor in tensors if tensor is not None}
    devices.add(torch.device(kwargs.get("device") or torch.get_default_device()))
    has_state = [d for d in devices if d.type not in ("cpu", "meta") and not is_capturing_stream()]
    return [torch.default_generator, *has_state]


def readable(generators: Iterable[torch.Generator]) -> list[Source]:
    return [each for each in generators if each.device.type == "cpu" or not is_capturing_stream()]


def states(sources: Sequence[Source]) -> list[bytes]:
    with functorch.Outside(), unobserved():
        return [_state(source) for source in sources]


def _state(source: Source) -> bytes:
    if isinstance(source, torch.device):
        state = torch.get_device_module(source).get_rng_state(source)
    elif isinstance(source, torch.Generator):
        state = source.get_state()
    else:
        return pickle.dumps(Generator(source, source).read())
    return ctypes.string_at(state.data_ptr(), state.nbytes)


def watched(
    run: MethodRun,
    op: str | None,
    sources: list[Source],
    function: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Call one op of the method, or all of it, which may draw from these generators, and note its draws."""
    call, is_forward = run.call, run.method.name == "forward"
    unrepeatable = replay(sources) if is_forward else []
    before = states(sources)
    result = function(*args, **kwargs)
    after = states(sources)
    for source, state in ((source, new) for source, old, new in zip(sources, before, after) if old != new):
        if call.traced and call.differentiated and source in unrepeatable and _may_outlast(run, source):
            raise call.definition.error(
                run.method,
                "draws from a generator that a compiled checkpoint does not replay.",
                "Draw from torch's default generator, or put the checkpoint around the compiled code.",
            )
        is_unseen = is_forward and not (
            run.method.opaque or isinstance(source, (torch.Generator, torch.device))
        )
        if is_unseen and any(randomness == "different" for _, randomness in functorch.open_vmaps()):
            raise Untraceable(
                f"{call.name}.forward draws from Python's or NumPy's generator, once for all the examples of a "
                "vmap.\nDraw with torch, or decorate `forward` with @torchrules.opaque."
            )
        run.draws = {**run.draws, source: run.draws.get(source, set()) | {(state, _placing(op, result))}}
    return result


def _placing(op: str | None, result: Any) -> Hashable:
    """What decides which element got which number, apart from the generator. They go by the order of the memory."""
    if op is None or not isinstance(result, Tensor) or result.layout is not torch.strided or result.is_nested:
        return None
    if result.is_contiguous() or functorch.open_vmaps():
        return None
    # A transform goes by the indices, and only plain dropout is mended.
    is_reordered = op.startswith("alpha_dropout") and bool(functorch.depth())
    return tuple(result.shape), result.stride(), is_reordered


def note_hidden_dropout(run: MethodRun, name: str, args: Sequence[Any]) -> None:
    """Note the dropout of a recurrent layer on CUDA. cuDNN keeps a state for that, which nothing can read or repeat."""
    if name in _RECURRENT and args[0].is_cuda and torch.backends.cudnn.enabled and not tracing():
        layers, share, is_training = [each for each in args if isinstance(each, int | float)][1:4]
        if layers > 1 and share and is_training:
            run.draws = {**run.draws, "cudnn": {(uuid.uuid4().bytes, None)}}


def check(run: MethodRun) -> None:
    """Raise if the method drew other random numbers than `forward` did from the same generator."""
    earlier = run.call.outcome.effects.draws
    # Code that is differentiated again may make its generator anew, and then has one in place of another.
    unused = earlier.keys() - run.draws.keys() - {torch.default_generator} if run.differentiates else ()
    replaced = [earlier[source] for source in unused if isinstance(source, torch.Generator)]
    for source, drawn in run.draws.items():
        allowed = earlier.get(source) or set().union(*replaced)
        if {state for state, _ in drawn} <= {state for state, _ in allowed} and not drawn <= allowed:
            raise run.call.definition.error(
                run.method,
                "repeats a draw of forward's on a tensor with other strides, which puts the numbers in other places.",
                "Make that tensor contiguous in both, or keep the draw with torchrules.keep.",
            )
        if (allowed or run.call.repeats) and not drawn <= allowed:
            raise run.call.definition.error(
                run.method,
                "draws new random numbers, as forward did, so it would differentiate another draw. "
                "A module that has dropout on does that.",
                "Keep the draw with torchrules.keep, or repeat it inside torch.random.fork_rng(), or put the "
                "module in eval mode. For noise of its own, use a torch.Generator that forward does not.",
            )


def replay(sources: Sequence[Source], moment: str = "draw") -> list[Source]:
    """Note the generators' states in a checkpoint's first run, and set them in its recomputation.

    Torch does that for its default ones. Returns those for which this may be a recomputation that nothing recorded.
    """
    own = [
        each for each in sources if each is not torch.default_generator and not isinstance(each, torch.device)
    ]
    earlier, logs = recomputation.log, open_logs() if own and is_checkpointed() else []
    with functorch.Outside(), unobserved():
        for place in (Generator(each, each) for each in dict.fromkeys(own)):
            if earlier and earlier.draws.get((place.holder, moment)):
                place.write(earlier.draws[place.holder, moment].pop(0))
            for log in logs:
                log.draws.setdefault((place.holder, moment), []).append(place.read())
    return own if earlier is None and replays.backward_pass() != -1 else []


def replay_at_start(reaches: Sequence[Reach]) -> None:
    """Replay torch's own generators for a whole `forward`, which may read a state before it draws."""
    replay(readable(place.holder for reach in reaches for place in reach.torch_generators), "start")


def _may_outlast(run: MethodRun, source: Source) -> bool:
    """Whether the generator may be one that the method did not make for this run."""
    return any(
        reach.unread_packages
        or reach.memos
        or any(source is place.holder for place in reach.all_generators())
        for reach in run.reaches()
    )


class RandomState:
    """The state of torch's, Python's and NumPy's global generators, and of any in `reach`."""

    def __init__(self, reach: Reach | None = None) -> None:
        modules = [random.random.__self__, *([sys.modules["numpy"].random] if "numpy" in sys.modules else [])]  # type: ignore[attr-defined]
        self._reach, others = reach, reach.all_generators() if reach else []
        with functorch.Outside(), unobserved():
            self._cpu = torch.get_rng_state()
            self._devices = {
                device: torch.get_device_module(device).get_rng_state(device) for device in _accelerators()
            }
            self._others = [(p, p.read()) for p in (*(Generator(m, m) for m in modules), *others)]

    def again(self) -> "RandomState":
        """The state of the same generators now."""
        return RandomState(self._reach)

    def fingerprint(self) -> list[bytes]:
        """The present states of the same generators, in a form that can be compared."""
        return states([torch.default_generator, *self._devices, *(place.holder for place, _ in self._others)])

    def restore(self) -> None:
        with functorch.Outside(), unobserved():
            torch.set_rng_state(self._cpu)
            for device, drawn in self._devices.items():
                torch.get_device_module(device).set_rng_state(drawn, device)
            for place, state in self._others:
                place.write(state)


def _accelerators() -> list[torch.device]:
    """The accelerators whose state can be read. Asking an unused one would start it, and a capture forbids it."""
    kind = None if is_capturing_stream() else torch.accelerator.current_accelerator()
    backend = None if kind is None else torch.get_device_module(kind)
    if kind is None or backend is None or not getattr(backend, "is_initialized", backend.is_available)():
        return []
    return [torch.device(kind.type, index) for index in range(backend.device_count())]
