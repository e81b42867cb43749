"""Tapes a few calls of each custom forward and its backward, and compares the two when the pass is over."""

import gc
import inspect
import sys
import types
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from torchrules._torch import functorch
from torchrules._torch.autograd_graph import function_of, in_backward, leaf_of, node_number
from torchrules._torch.eager import in_dual_level
from torchrules._torch.probes import Invisible, is_capturing_stream, is_recording_program, memory_of
from torchrules.diagnostics._record.facts import RuleFacts, RunFacts
from torchrules.diagnostics._record.inventory.steps import has_several_ranks
from torchrules.diagnostics._record.patches import installer
from torchrules.diagnostics._record.patches.listener import Ending, Listener
from torchrules.diagnostics._record.patches.routine import replaying, uncounted
from torchrules.diagnostics._record.rules import tape as tapes
from torchrules.diagnostics._record.rules.comparison import (
    SampledCall,
    compare_replay,
    is_float,
    is_reproduced,
    snapshot,
    widen,
)
from torchrules.diagnostics._record.rules.tape import Tape
from torchrules.diagnostics._record.sites import nearest_user_site
from torchrules.diagnostics._record.tracing.operands import Operands

#: The copies of all calls that wait to be compared stay within this many bytes.
MOST_BYTES = 16 << 20
#: In one round, a rule's calls at this many lines or shapes are taped. After a large one, no more are.
_MOST_CALLS = 6
_LARGE = 64 << 10
#: A round lasts this many passes, and each begins this many times later than the last.
_ROUND, _SPACING = 2, 8
#: A large call is taped again only once the weights have had this many passes to leave their initial values.
_FIRST_LARGE_REPEAT = 64
#: After a relative change this small, more than this share of a tensor's elements change only if they have a slope.
_NUDGE, _SLOPED_SHARE = 1e-9, 0.01
_MOST_VISITS = 20_000
_SURROGATE = "it is taken for a surrogate, which `surrogate = True` in the class would say"


@dataclass(eq=False)
class _Taped(SampledCall):
    """A sample whose forward and backward are replayed, and never run."""

    forward: Tape = field(kw_only=True)
    backward: Tape | None = None
    bytes: int = 0
    #: The intermediates of forward that backward used without a history, while it was building a graph.
    unlinked: set[int] = field(default_factory=set)
    reruns = False

    def note_read(self, tensor: Tensor) -> bool:
        """Let backward read any tensor, and note an intermediate of forward that it uses without a history."""
        slot = self.forward.intermediates.get(tensor)
        if slot is not None and torch.is_grad_enabled() and is_float(tensor) and not tensor.requires_grad:
            self.unlinked.add(slot)
        return True

    def has_unlinked_slope(self) -> bool:
        """Whether one of the `unlinked` intermediates changes with the inputs, as a mask does not."""
        if not self.unlinked:
            return False
        generator = torch.Generator().manual_seed(0)
        args = list(map(widen, self.args))
        nudged = [
            arg * (1 + _NUDGE * torch.rand(arg.shape, generator=generator, dtype=torch.float64))
            if is_varied
            else arg.clone()
            for arg, is_varied in zip(args, self.wanted)
        ]
        here, near = (
            self.forward.play(each, wide=True, wanted=list(self.unlinked))
            for each in ([arg.clone() for arg in args], nudged)
        )
        return any(float((a != b).double().mean()) > _SLOPED_SHARE for a, b in zip(here, near))

    def run(self, args: list[Any]) -> list[Any]:
        copies = [arg.clone() for arg in args if arg is not None]
        wide = all(arg is widen(arg) for arg in args)
        return self.forward.play(copies, wide=wide)

    def pull(self, args: list[Any], scale: float = 1, *, create_graph: bool = False) -> list[Any]:
        """Replay backward with scaled cotangents. That is at the recorded inputs, whatever `args` are."""
        if self.backward is None or self.backward.refusal:
            raise NotImplementedError
        given = [scale * widen(each) for each in self.cotangents if each is not None]
        results = self.backward.play(given, wide=True)
        return [None if each is None else each / scale for each in results]


@dataclass
class _Round:
    """The calls of one rule that have been taped in the present round, by line and shapes."""

    calls: weakref.WeakValueDictionary[object, _Taped] = field(default_factory=weakref.WeakValueDictionary)
    done: set[object] = field(default_factory=set)
    is_full: bool = False


class Taping:
    def __init__(self, run: RunFacts, listener: Listener) -> None:
        #: Whether calls are wanted even if they are not traced.
        self.is_due = True
        self._run = run
        self._listener = listener
        self.due_until = _ROUND
        self._next_round = 1
        self._rounds: dict[RuleFacts, _Round] = {}
        self._decided: set[RuleFacts] = set()
        self._alive: weakref.WeakSet[_Taped] = weakref.WeakSet()
        self._finished: list[tuple[RuleFacts, _Taped]] = []

    def apply(self, rule: RuleFacts, cls: type, args: tuple[Any, ...]) -> Ending | None:
        """Tape an outermost `apply`, if this round has room for it and has none like it."""
        if rule in self._decided or not rule.is_worth_comparing:
            return None
        round_ = self._rounds.setdefault(rule, _Round())
        if round_.is_full or len(round_.calls) + len(round_.done) >= _MOST_CALLS or not _may_tape():
            return None
        tensors = Operands(args).tensors
        key = nearest_user_site(sys._getframe(1)), *(() if each.is_nested else each.shape for each in tensors)
        if key in round_.calls or key in round_.done or not any(each.requires_grad for each in tensors):
            return None
        size = sum(map(tapes.size_of, tensors))
        room = MOST_BYTES - sum(each.bytes for each in self._alive) - 4 * size  # With results and gradients.
        if room < 0 or any(memory_of(each) is None or each.is_meta for each in tensors):
            rule.events.add(
                "not replayed", detail=tapes.TOO_LARGE if room < 0 else "its inputs are not plain tensors"
            )
            return None
        inputs = list({id(each): each for each in tensors}.values())
        wanted = [each.requires_grad and not _has_side_gradient(each) for each in inputs]
        tape = Tape(
            inputs, [each for each in inputs if each.requires_grad], _KnownTensors(cls, args).holds, room
        )
        sample = _Taped(cls, snapshot(inputs), {}, wanted, forward=tape, bytes=4 * size)
        sample.positions = [
            next(at for at, arg in enumerate(args) if id(each) in map(id, Operands((arg,)).tensors))
            for each in inputs
        ]
        sample.is_whole = wanted == [each.requires_grad for each in inputs]
        edges = [_edge_of(each) if each.requires_grad else None for each in inputs]
        stop = installer.watch_ops(self._watcher(tape))

        def finish(result: Any, error: BaseException | None) -> None:
            saw_all, outputs = stop(), Operands((result,)).tensors
            tape.close(outputs)
            nodes = {each.grad_fn for each in outputs} - {None}
            if error is not None or not nodes:
                return
            node = nodes.pop()
            sample.bytes += tape.bytes + 2 * sum(map(tapes.size_of, outputs))
            refusal = tapes.TOO_LARGE if sample.bytes > room + 4 * size else tape.refusal
            if refusal or nodes or not saw_all or function_of(node) is None:
                rule.events.add("not replayed", detail=refusal or tapes.LEAVES_TORCH)
                round_.done.add(key)
                return
            if tape.has_drawn:
                rule.events.add("draws")
            sample.outputs, sample.eps = snapshot(outputs), tape.eps
            sample.has_spare_input = any(
                is_float(each) and at not in tape.read and not each.requires_grad and each.dim() > 0
                for at, each in enumerate(inputs)
            )
            round_.calls[key] = sample
            self._alive.add(sample)
            round_.is_full = size > _LARGE
            self._await_backward(rule, sample, node, outputs, edges, lambda: round_.done.add(key))

        return finish

    def after_pass(self) -> None:
        """After a checked pass, compare the finished tapes on the CPU and begin a new round if one is due.

        Tapes on a device wait for the end of the run, so that no step is stalled.
        """
        self.compare(lambda sample: all(arg.is_cpu for arg in sample.args))
        passes = self._run.backward_passes
        was_large = any(each.is_full for each in self._rounds.values())
        if (
            passes >= max(self._next_round, _FIRST_LARGE_REPEAT * was_large)
            and self._rounds.keys() - self._decided
        ):
            self._rounds = {rule: _Round() for rule in self._rounds}
            self._next_round, self.due_until = _SPACING * passes, passes + (_ROUND if passes > 1 else 1)
        self.is_due = passes < self.due_until

    def compare(self, is_ready: Callable[[SampledCall], bool] = lambda _: True) -> None:
        for pair in [pair for pair in self._finished if is_ready(pair[1])]:
            self._finished.remove(pair)
            rule, sample = pair
            self._alive.discard(sample)
            if rule not in self._decided:
                with uncounted(), Invisible(), torch.autocast("cpu", enabled=False):
                    self._judge(rule, sample)

    def release(self) -> None:
        self._finished.clear()

    def _judge(self, rule: RuleFacts, sample: _Taped) -> None:
        """Compare one taped call with finite differences, and put the verdict in the rule's facts."""
        sample.move_to_host()  # The CPU has double precision, and the script needs the device's memory.
        if has_several_ranks() and not is_reproduced(sample):
            rule.events.add("not replayed", detail="its backward may communicate with other ranks")
            return
        found = compare_replay(sample)
        if found is None:
            rule.events.add("not replayed", detail="finite differences of its ops give no answer")
        elif any(each.surrogate for each in found):
            rule.events.add("not replayed", detail=_SURROGATE)
            rule.comparisons = None
            self._decided.add(rule)
        else:
            rule.comparisons = [*(rule.comparisons or ()), *found]
            if not rule.is_rule and sample.has_unlinked_slope():
                rule.events.add("intermediate unlinked")
            if sum(not each.is_slight for each in rule.comparisons) > 1:
                self._decided.add(rule)

    def _await_backward(
        self,
        rule: RuleFacts,
        sample: _Taped,
        node: Any,
        outputs: list[Tensor],
        edges: list[object],
        on_done: Callable[[], None],
    ) -> None:
        """Hook the call's node, to tape its backward. The hooks hold no node and no tensor of the script's."""
        slots = [each.output_nr if each.grad_fn is node else None for each in outputs]
        targets = [_edge_to(*pair) for pair in node.next_functions]
        waiting, stops = [sample], []

        def before(given: Any) -> None:
            cotangents = [None if slot is None else given[slot] for slot in slots]
            tensors = [each for each in cotangents if each is not None]
            if (
                waiting
                and tensors
                and all(memory_of(each) is not None for each in tensors)
                and not functorch.depth()
            ):
                taped = waiting[0]
                taped.take_cotangents(cotangents)
                taped.backward = Tape(tensors, tensors, taped.note_read, taped.bytes)
                stops.append(installer.watch_ops(self._watcher(taped.backward)))

        def after(results: Any, given: Any) -> None:
            if not stops:
                return
            saw_all, taped = stops.pop()(), waiting.pop()
            shares = [
                [each for each, target in zip(results, targets) if each is not None and target == edge]
                for edge in edges
            ]
            if taped.backward is not None:
                taped.backward.close([each[0] if len(each) == 1 else None for each in shares])
                taped.backward = taped.backward if saw_all else None
            with Invisible():
                taped.gradients = [
                    sum(each.detach().to_dense() for each in share) if share else None for share in shares
                ]
            on_done()
            self._finished.append((rule, taped))

        node.register_prehook(self._listener.contained(before))
        node.register_hook(self._listener.contained(after))

    def _watcher(self, tape: Tape) -> Any:
        watch = self._listener.contained(tape.watch)

        def watcher(*op: Any) -> Any:
            finish = watch(*op)
            return finish and self._listener.contained(finish)

        return watcher


def _may_tape() -> bool:
    is_elsewhere = (
        in_backward() or is_recording_program() or is_capturing_stream() or installer.ops_are_paused()
    )
    return torch.is_grad_enabled() and not (
        is_elsewhere or replaying.depth or functorch.depth() or in_dual_level()
    )


def _has_side_gradient(tensor: Tensor) -> bool:
    """Whether a tensor carries another of its shape, such as `main_grad`, which a backward may fill in its place."""
    return any(isinstance(each, Tensor) and each.shape == tensor.shape for each in vars(tensor).values())


def _edge_of(tensor: Tensor) -> object:
    """What identifies the edge along which a tensor's gradient leaves, as `_edge_to` does from the node's side."""
    return id(tensor) if tensor.grad_fn is None else (node_number(tensor.grad_fn), tensor.output_nr)


def _edge_to(node: Any, slot: int) -> object:
    if node is None:
        return ()
    leaf = leaf_of(node)
    return (node_number(node), slot) if leaf is None else id(leaf)


class _KnownTensors:
    """The tensors that a call's arguments, class and module hold. Any other may come from an extension."""

    def __init__(self, cls: type, args: tuple[Any, ...]) -> None:
        forward = inspect.unwrap(type.__getattribute__(cls, "forward"))
        self._waiting = [
            args,
            *map(vars, cls.__mro__),
            getattr(forward, "__closure__", None),
            getattr(forward, "__globals__", None),
        ]
        self._seen: set[int] = set()
        self._next = 0

    def holds(self, tensor: Tensor) -> bool:
        while id(tensor) not in self._seen and self._next < min(len(self._waiting), _MOST_VISITS):
            item, self._next = self._waiting[self._next], self._next + 1
            if id(item) not in self._seen:
                self._seen.add(id(item))
                if type(item) is types.FunctionType:
                    self._waiting.append(item.__closure__)
                elif not issubclass(type(item), (type, types.ModuleType, types.FrameType, BackwardCFunction)):
                    self._waiting += gc.get_referents(item)
        return id(tensor) in self._seen
