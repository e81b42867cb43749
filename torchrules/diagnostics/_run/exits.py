"""Catches the ways in which a process ends without unwinding: SIGTERM, SIGHUP and `os._exit`."""

import _thread
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NoReturn

from torchrules.diagnostics._run.terminal import flush_script_output
from torchrules.diagnostics._statuses import status_after_signal

_FATAL = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
#: How long the main thread has to handle a signal before it is taken to be stuck in C.
_STUCK_SECONDS = 1.0
_real_exit = os._exit


def exit_now(status: int) -> NoReturn:
    flush_script_output()
    _real_exit(status)


def die_of(number: int) -> NoReturn:
    """End by the signal itself, so that a parent sees what it would have seen."""
    try:
        signal.signal(number, signal.SIG_DFL)
        os.kill(os.getpid(), number)
    finally:  # Only the main thread may restore a handler.
        _real_exit(status_after_signal(number))


@contextmanager
def ctrl_c_ignored() -> Iterator[None]:
    """Ignore Ctrl-C in the block, so that a second one does not cost the report."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.SIG_DFL if previous is None else previous)


class ExitHooks:
    """Calls `on_signal(number)` or `on_exit(status)` where the process would have ended at once."""

    def __init__(self, on_signal: Callable[[int], None], on_exit: Callable[[int], None]) -> None:
        self._on_signal = on_signal
        self._on_exit = on_exit
        self._pipe: tuple[int, ...] = ()

    def install(self) -> None:
        for number in _FATAL:
            if signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, self._handle)
        vars(os)["_exit"] = self._exit
        if os.name == "posix":
            self._pipe = os.pipe()
            os.set_blocking(self._pipe[1], False)
            signal.set_wakeup_fd(self._pipe[1], warn_on_full_buffer=False)
            # Not a `threading.Thread`, which the script would count among its own.
            _thread.start_new_thread(self._watch, (self._pipe[0],))
            _excuse_our_thread()
            os.register_at_fork(after_in_child=self._forget)

    def _handle(self, number: int, frame: FrameType | None = None) -> None:
        # A script's own handler may chain to the one it replaced. Without the doctor, that calls nothing.
        if signal.getsignal(number) == self._handle:
            self._on_signal(number)

    def _exit(self, status: int) -> NoReturn:
        if self._pipe or os.name != "posix":
            self._on_exit(status)
        _real_exit(status)

    def _watch(self, pipe: int) -> None:
        """Handle signals on a thread too, since the main thread runs no handler while a collective hangs."""
        while received := os.read(pipe, 1):
            if received[0] in _FATAL:
                time.sleep(_STUCK_SECONDS)
                self._handle(received[0])

    def _forget(self) -> None:
        """Undo `install` in a forked child."""
        if not self._pipe:
            return
        if (other := signal.set_wakeup_fd(-1)) != self._pipe[1]:
            signal.set_wakeup_fd(other)
        self._pipe = ()
        vars(os)["_exit"] = _real_exit
        for number in _FATAL:
            if signal.getsignal(number) == self._handle:
                signal.signal(number, signal.SIG_DFL)


def _excuse_our_thread() -> None:
    """Keep Python 3.12's warning of a fork in a process with threads from being about the doctor's thread.

    That thread only waits on a pipe, so it holds no lock that a child could inherit. It cannot be stopped for
    the fork instead, since some versions count threads after the hooks that would start it again.
    """
    if sys.version_info >= (3, 12):
        _watched_pids.add(os.getpid())
        os.register_at_fork(before=_add_filter, after_in_child=_remove_filter)


class _OnlyOurThread:
    """A warning filter's pattern that matches the fork warning if the doctor's thread is the only other.

    It counts threads when Python does. Any earlier would be wrong, as BLAS ends its own during the fork.
    """

    def match(self, message: str) -> bool:
        _remove_filter()
        return "is multi-threaded, use of fork" in message and _other_threads() == 1


_FILTER: Any = ("ignore", _OnlyOurThread(), DeprecationWarning, None, 0)
#: A forked child inherits the hooks but not the thread.
_watched_pids: set[int] = set()


def _add_filter() -> None:
    # A new list, since Python may be reading the old one; `filterwarnings` would repeat earlier warnings.
    if os.getpid() in _watched_pids:
        warnings.filters = [_FILTER, *warnings.filters]


def _remove_filter() -> None:
    warnings.filters = [each for each in warnings.filters if each is not _FILTER]


def _other_threads() -> int:
    try:
        return len(os.listdir("/proc/self/task")) - 1
    except OSError:
        return threading.active_count()  # It counts the caller's thread and not ours.
