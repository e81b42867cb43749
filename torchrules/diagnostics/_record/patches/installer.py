"""Keeps in place exactly the patches that the listeners need, and none where Dynamo could see them."""

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

from torchrules import _events
from torchrules._torch import dynamo_tracing
from torchrules._torch.autograd_graph import in_backward
from torchrules._torch.frames import never_compile
from torchrules._torch.op_mode import OpMode, OpWatcher
from torchrules._torch.probes import unobserved
from torchrules.diagnostics._imports import ImportHook
from torchrules.diagnostics._record import op_kinds
from torchrules.diagnostics._record.patches import functions, listener, training
from torchrules.diagnostics._record.patches.listener import Ending, Listener, begin, end
from torchrules.diagnostics._record.patches.patch import Patch
from torchrules.diagnostics._record.sites import keep_source


class _ThreadState:
    def __init__(self) -> None:
        self.mode = OpMode()
        self.pauses = 0
        #: One of the pauses is for an optimizer's step.
        self.stepping = False
        #: The second mode that `watch_ops` installs for the length of one call.
        self.borrowed: OpMode | None = None
        #: The compiled calls that are running, each with its endings.
        self.compiled: list[tuple[int, Any]] = []

    def __del__(self) -> None:
        # A thread that exits with a mode on its stack can deadlock in torch's destructors.
        with contextlib.suppress(Exception):
            self.mode.remove()


class _Threads(threading.local):
    def __init__(self) -> None:
        self.state = _ThreadState()


_threads = _Threads()
_lock = threading.RLock()
_hidden = 0
_tracers: tuple[Listener, ...] = ()


def connect(*new: Listener) -> None:
    with _lock:
        listener.publish((*listener.listeners, *new))
    refresh()


def disconnect(*old: Listener) -> None:
    with _lock:
        listener.publish(tuple(other for other in listener.listeners if other not in old))
    refresh()


def refresh() -> None:
    """Apply and undo patches to suit the listeners as they are now."""
    global _tracers
    with _lock:
        everyone = listener.listeners
        _tracers = tuple(each for each in everyone if each.tracing)
        follows_training = any(each.follows_training for each in everyone)
        if not _dynamo and not _importing_dynamo and dynamo_tracing.PACKAGE in sys.modules:
            _dynamo.extend(functions.dynamo_patches())
            _dynamo.append(Patch(dynamo_tracing.switch_point(), _wrap_switch))
            _dynamo.append(Patch(dynamo_tracing.lookup_point(), _wrap_lookup))
        _subscribe([each for each in everyone if each.hears_rules])
        _set(_always, bool(everyone))
        _set(_dynamo, bool(everyone))
        _set(_engine, follows_training)
        _set(_training, follows_training and not _hidden)
        _set(_tracing, bool(_tracers) and not _hidden)
    refresh_thread()


def refresh_thread() -> None:
    """Install or remove this thread's op mode. Modes belong to a thread, so each that trains must call this."""
    state = _threads.state
    if state.pauses and state.borrowed:
        state.borrowed.remove()
    if _tracers and not state.pauses:
        state.mode.watcher = _watch_op
        if not state.mode.installed and not in_backward():
            state.mode.install()
    else:
        state.mode.watcher = None
        if state.mode.installed and not in_backward():
            state.mode.remove()


def watch_ops(watcher: OpWatcher) -> Callable[[], bool]:
    """Tell `watcher` of this thread's ops, traced or not. The result stops that, and says whether it saw them all."""
    state, mode = _threads.state, OpMode()
    outer, state.borrowed, mode.watcher = state.borrowed, mode, watcher
    if not state.pauses:
        mode.install()

    def stop() -> bool:
        saw_all, mode.watcher = mode.installed, None
        mode.remove()
        state.borrowed = outer
        return saw_all

    return stop


def _subscribe(wanted: list[Listener]) -> None:
    """Make these, and no other listeners, the observers of `Rule`s."""
    for observer in _events.observers:
        if isinstance(observer, Listener) and observer not in wanted:
            _events.unsubscribe(observer)
    for observer in wanted:
        if observer not in _events.observers:
            _events.subscribe(observer)


def _set(patches: Sequence[Any], wanted: bool) -> None:
    for patch in patches:
        if wanted:
            patch.apply()
        else:
            patch.undo()


def _watch_op(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], caller: FrameType) -> Any:
    """Announce an op to the listeners that are tracing, and return what tells them of its result."""
    if not _tracers:
        _threads.state.mode.watcher = None
        return None
    name = op_kinds.name_of(func)
    if name in op_kinds.IGNORED:
        return None
    waiting = []
    with unobserved():
        for tracer in _tracers:
            try:
                finish = tracer.op(name, func, args, kwargs, caller)
            except Exception as error:
                tracer.failed(error)
            else:
                if finish is not None:
                    waiting.append((tracer, finish))
    if not waiting:
        return None

    def finish_all(result: Any) -> None:
        with unobserved():
            for tracer, finish in waiting:
                try:
                    finish(result)
                except Exception as error:
                    tracer.failed(error)

    return finish_all


def _pause(change: int) -> None:
    """Add to this thread's count of pauses. Its op mode is off the stack while that is above zero."""
    _threads.state.pauses += change
    refresh_thread()


def pause_for_step() -> Ending:
    """Stop reporting this thread's ops while an optimizer works, until the result is called."""
    if not _threads.state.stepping:
        _threads.state.stepping = True
        _pause(1)
    return resume_after_step


def resume_after_step(*_: object) -> None:
    """Report this thread's ops again. Later events call this too, since a step that raises never ends."""
    was_stepping, _threads.state.stepping = _threads.state.stepping, False
    _pause(-was_stepping)


def ops_are_paused() -> bool:
    return _threads.state.pauses > 0


def in_compiled_call() -> bool:
    return bool(_threads.state.compiled)


@contextlib.contextmanager
def ops_paused() -> Iterator[None]:
    _pause(1)
    try:
        yield
    finally:
        _pause(-1)


def _hide(change: int) -> None:
    global _hidden
    with _lock:
        _hidden += change
    _threads.state.pauses += change
    refresh()


@contextlib.contextmanager
def hidden() -> Iterator[None]:
    """Undo, on every thread, the patches that Dynamo would trace into."""
    _hide(1)
    try:
        yield
    finally:
        _hide(-1)


@contextlib.contextmanager
def _around_dynamo_import(spec: object) -> Iterator[None]:
    """Hide the patches while Dynamo is imported, since it remembers some of torch's functions then."""
    global _importing_dynamo
    _importing_dynamo = True
    with hidden():
        try:
            yield
        finally:
            _importing_dynamo = False


def _wrap_switch(original: Any) -> Any:
    """Notice each entry into compiled code, and each exit."""

    @never_compile
    def switch(setting: Any) -> Any:
        caller = sys._getframe(1)
        if caller.f_code.co_name == dynamo_tracing.COMPILED_ENTRY:
            _enter_or_leave_compiled(id(caller))
        return original(setting)

    return switch


def _wrap_lookup(original: Any) -> Any:
    """Give Dynamo's table the real functions. A patch in it would change what is compiled, even after the run."""

    def load_object(name: str) -> Any:
        found = original(name)
        if _hidden or not getattr(found, "__wrapped__", None):
            return found
        with hidden():
            return original(name)

    return load_object


def _enter_or_leave_compiled(frame: int) -> None:
    running = _threads.state.compiled
    if running and running[-1][0] == frame:
        endings = running.pop()[1]
        _hide(-1)
        end(endings, None, None)
    else:
        running.append((frame, begin("compiled")))
        _hide(1)


def _after_fork() -> None:
    global _lock, _tracers
    _lock, _tracers = threading.RLock(), ()


_importing_dynamo = False
_always = [*functions.eager_patches(), ImportHook(dynamo_tracing.PACKAGE.__eq__, _around_dynamo_import)]
_dynamo: list[Patch] = []
_engine = [training.engine_patch(), ImportHook(lambda name: not name.startswith("torch."), keep_source)]
_training = training.training_patches(ops_paused, hidden)
_tracing = training.tracing_patches()

never_compile(_enter_or_leave_compiled, nor_callees=True)
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_after_fork)
