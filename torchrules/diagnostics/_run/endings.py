"""The ways a process ends without unwinding: SIGTERM, SIGHUP and `os._exit`."""

import _thread
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import NoReturn

from torchrules.diagnostics._run.fork_warning import excuse_one_thread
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
    """An impatient second Ctrl-C must not cost the report."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.SIG_DFL if previous is None else previous)


class Endings:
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
            excuse_one_thread()
            os.register_at_fork(after_in_child=self._forget)

    def _handle(self, number: int, frame: FrameType | None = None) -> None:
        # A script's own handler may chain to the one it replaced. Without us there was none to call.
        if signal.getsignal(number) == self._handle:
            self._on_signal(number)

    def _exit(self, status: int) -> NoReturn:
        if self._pipe or os.name != "posix":
            self._on_exit(status)
        _real_exit(status)

    def _watch(self, pipe: int) -> None:
        """Python runs handlers only between bytecodes, so never while a collective hangs."""
        while received := os.read(pipe, 1):
            if received[0] in _FATAL:
                time.sleep(_STUCK_SECONDS)
                self._handle(received[0])

    def _forget(self) -> None:
        """Leave a forked child as it would have been."""
        if not self._pipe:
            return
        if (other := signal.set_wakeup_fd(-1)) != self._pipe[1]:
            signal.set_wakeup_fd(other)
        self._pipe = ()
        vars(os)["_exit"] = _real_exit
        for number in _FATAL:
            if signal.getsignal(number) == self._handle:
                signal.signal(number, signal.SIG_DFL)
