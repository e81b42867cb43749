"""The events that the patches announce, and how each reaches the listeners that want it."""

import os
import sys
from collections.abc import Callable, Sequence
from types import CodeType, FrameType
from typing import Any

import torch

from torchrules._events import Mode, Observer
from torchrules._torch.frames import never_compile
from torchrules._torch.probes import unobserved
from torchrules.diagnostics._record.patches import routine

#: Called when the thing that began is over, with its result or else its exception.
Ending = Callable[[Any, BaseException | None], None]
#: Called with the result of an op.
Finish = Callable[[Any], None]
#: The code and line that Dynamo is tracing, innermost first.
TracedStack = list[tuple[CodeType, int]]


class Listener(Observer):
    """Hears what torch does from the patches and, as an `Observer`, what `Rule`s do from themselves.

    Override the events that you need. Any thread may call them, and each may return an `Ending`.
    """

    #: Whether it wants more than the runs of `autograd.Function`s.
    follows_training = False
    #: Whether it wants every op and module call just now. Call `installer.refresh` after a change.
    tracing = False
    #: Whether it wants the events of an `Observer` just now. Call `installer.refresh` after a change.
    hears_rules = False
    on_failure: Callable[[Exception], None] | None = None

    def failed(self, error: Exception) -> None:
        """Hand the exception of one of its methods to `on_failure`, so that the script does not see it."""
        if self.on_failure is None:
            raise error
        self.on_failure(error)

    def contained(self, action: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap an action that the script's own code will call: no mode sees it, and its exceptions go to `failed`."""

        def run(*args: Any) -> Any:
            try:
                with unobserved():
                    return action(*args)
            except Exception as error:
                self.failed(error)
                return None

        never_compile(run, nor_callees=True)
        return run

    def counters_for(self, function: type) -> list[routine.Counter] | None:
        """The counters that replace `function` and `derivative` for a plain eager run, or `None` if it needs those.

        A listener that overrides either overrides this too, and calls `routine.ask_again` when its answer changes.
        """
        return None

    def function(self, function: type, args: tuple[Any, ...], transformed: bool) -> Ending | None:
        """`function.apply(*args)` is called, directly or under `torch.func`."""
        return None

    def function_unseen(self, function: type) -> None:
        """`function` was applied through an alias that no patch can reach, so its arguments are not known."""

    def derivative(self, function: type, mode: Mode, node: Any, given: tuple[Any, ...]) -> Ending | None:
        """A Function's `backward` or `jvp` is given cotangents or tangents."""
        return None

    def function_traced(self, function: type, stack: TracedStack) -> Ending | None:
        """Dynamo traces `function.apply`. The result says whether the backward was kept."""
        return None

    def code_traced(self, code: CodeType, stack: TracedStack) -> None:
        """Dynamo traces a call, outside any `Function.apply`."""

    def compiled(self) -> Ending | None:
        """A compiled function is called."""
        return None

    def exported(self) -> Ending | None:
        """`torch.export.export` is called."""
        return None

    def backward(
        self, roots: Sequence[Any], inputs: Sequence[Any], accumulate: bool, create_graph: bool, retain: bool
    ) -> Ending | None:
        """The engine runs a pass: for `backward`, which accumulates, or `autograd.grad`, which returns gradients."""
        return None

    def takes_as_routine(self, roots: Sequence[Any]) -> bool:
        """Whether this accumulating pass needs only `routine_backward`, not `backward` and `backward_finished`."""
        return False

    def routine_backward(self, arguments: Sequence[Any], error: BaseException | None) -> None:
        """A routine pass, with these arguments of the engine, has ended. Its exceptions reach the script."""

    def backward_finished(self) -> None:
        """A pass has returned. Its exceptions reach the script."""

    def op(
        self, name: str, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], caller: FrameType
    ) -> Finish | None:
        """An op is about to run. What this returns is not called if the op raises."""
        return None

    def module(self, module: torch.nn.Module, args: tuple[Any, ...], fused: bool) -> Ending | None:
        """A module is called; if `fused`, it may take a fast path, and its ops are not reported."""
        return None

    def wrapped(self, source: Any, tensor: torch.Tensor) -> None:
        """`nn.Parameter(source)` or `Variable(source)` made `tensor`."""

    def registered(self, module: torch.nn.Module, name: str, parameter: torch.Tensor) -> None:
        """A module is about to hold a parameter under this name."""

    def parameters_listed(self, caller: FrameType | None) -> None:
        """`caller` goes through a module's parameters."""

    def replicating(self, wrapper: torch.nn.Module) -> Ending | None:
        """A `DistributedDataParallel` is being made."""
        return None

    def checkpoint(self, frame: Any) -> Ending | None:
        """A checkpoint that is not reentrant begins. Its frame is whole only at the ending."""
        return None

    def swapping(self, first: torch.Tensor, second: torch.Tensor) -> Ending | None:
        """`swap_tensors` is called, which refuses tensors that have weak references."""
        return None

    def forward_fetched(self, owner: type, caller: FrameType) -> None:
        """Code read `owner.forward`."""

    def grad_mode_off(self, caller: FrameType, inference: bool) -> None:
        """`caller` is about to turn grad mode off, or to enter inference mode."""

    def forward_mode(self) -> None:
        """A level of forward-mode differentiation is entered."""

    def optimizer_extended(self, optimizer: torch.optim.Optimizer) -> None:
        """An optimizer was given a group of parameters, as each is when it is made."""

    def step(self, optimizer: torch.optim.Optimizer, with_closure: bool) -> Ending | None:
        """An optimizer steps. The ending is given the optimizer, and is not called if the step raises."""
        return None

    def zero_grad(self, owner: torch.optim.Optimizer | torch.nn.Module) -> Ending | None:
        """An optimizer or a module clears its gradients."""
        return None

    def scaling(self) -> None:
        """A `GradScaler` scales a loss."""

    def scaler_step(self, optimizer: torch.optim.Optimizer) -> None:
        """A `GradScaler` is asked to step an optimizer, which it may skip."""

    def unscaling(self, optimizer: torch.optim.Optimizer) -> None:
        """A `GradScaler` unscales an optimizer's gradients, or has a fused optimizer do that."""

    def clipping(self) -> None:
        """One of torch's functions that clip gradients is called."""


#: Replaced, never mutated, so that other threads can iterate over it.
listeners: tuple[Listener, ...] = ()
after_backward: list[Callable[[], None]] = []
#: For each event, the listeners that override it, with their methods.
_handlers: dict[str, list[tuple[Listener, Callable[..., Any]]]] = {}


#: The one listener that follows backward passes, if there is just one. It is offered each pass as a routine one.
sole_follower: Listener | None = None


def ask_for_counters(function: type) -> None:
    """Have the Function's runs only counted from now on, if no listener needs more."""
    answers = [answer(function) for _, answer in _handlers.get("counters_for", ())]
    if None not in answers:
        routine.count_only(function, [counter for answer in answers for counter in answer or ()])


def publish(current: tuple[Listener, ...]) -> None:
    """Make these the listeners, and sort their methods by event."""
    global listeners, after_backward, sole_follower, _handlers
    listeners = current
    routine.ask_again()
    _handlers = {event: _handlers_of(event) for event, member in vars(Listener).items() if callable(member)}
    after_backward = [handler for _, handler in _handlers["backward_finished"]]
    sole_follower = _handlers["backward"][0][0] if len(_handlers["backward"]) == 1 else None


def _handlers_of(event: str) -> list[tuple[Listener, Callable[..., Any]]]:
    default = getattr(Listener, event)
    return [(each, getattr(each, event)) for each in listeners if getattr(type(each), event) is not default]


def begin(event: str, *details: Any) -> list[tuple[Listener, Ending]]:
    """Announce an event to each listener that overrides it, and return the endings that they ask for."""
    endings = []
    with unobserved():
        for listener, handler in _handlers.get(event, ()):
            try:
                ending = handler(*details)
            except Exception as error:
                listener.failed(error)
            else:
                if ending is not None:
                    endings.append((listener, ending))
    return endings


def end(endings: list[tuple[Listener, Ending]], result: Any, error: BaseException | None) -> None:
    """Call the endings, the latest first."""
    with unobserved():
        for listener, ending in reversed(endings):
            try:
                ending(result, error)
            except Exception as fault:
                listener.failed(fault)


def both(first: Ending | None, second: Ending | None) -> Ending | None:
    """Join two endings into one. The second began later, and so ends first."""
    if first is None or second is None:
        return first or second

    def finish(result: Any, error: BaseException | None) -> None:
        second(result, error)
        first(result, error)

    return finish


def around(
    endings: list[tuple[Listener, Ending]], run: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Return `run(*args, **kwargs)`, and call the endings however it ends."""
    try:
        result = run(*args, **kwargs)
    except BaseException as error:
        end(endings, None, error)
        raise
    if endings:
        end(endings, result, None)
    return result


never_compile(ask_for_counters, nor_callees=True)
never_compile(begin, nor_callees=True)
never_compile(end, nor_callees=True)
never_compile(around)
if sys.platform != "win32":
    # A forked child, such as a data loader's worker, is not the run that they were recording.
    os.register_at_fork(after_in_child=lambda: publish(()))
