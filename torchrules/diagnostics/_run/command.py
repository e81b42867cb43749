"""`torchrules doctor`: run the script, and write one whole report however it ends."""

import atexit
import importlib
import os
import signal
import sys
import threading
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from torchrules.diagnostics._model import Report, counted
from torchrules.diagnostics._run.children import LIMIT_SIGNAL, Children
from torchrules.diagnostics._run.destination import Destination
from torchrules.diagnostics._run.exits import ExitHooks, ctrl_c_ignored, exit_now
from torchrules.diagnostics._run.live import LiveOutput
from torchrules.diagnostics._run.merge import ProcessReport, merge
from torchrules.diagnostics._run.node import Node
from torchrules.diagnostics._run.script import Script, print_uncaught
from torchrules.diagnostics._run.terminal import Terminal
from torchrules.diagnostics._run.watch import StepLimit, WatchedProcess, describe_failure
from torchrules.diagnostics._settings import Settings, UsageError
from torchrules.diagnostics._statuses import ExitStatus, doctor_status, status_after, status_after_signal


class DoctorCommand:
    def __init__(self, settings: Settings, destination: Destination) -> None:
        root = self._root = Path.cwd()
        self._settings = settings
        self._import_path = sys.path[1:]
        self._destination = destination
        self._terminal = Terminal()
        try:
            self._node = Node.join(destination)
        except OSError as error:
            raise UsageError(f"the ranks need a temporary folder to share; set TMPDIR ({error})") from None
        shared = self._node.folder if self._node else None
        live = (
            LiveOutput(self._terminal, settings.ignore, root, shared) if destination.allows_remarks else None
        )
        self._watch = WatchedProcess(
            settings, root, live, self._halt, self._node.rank if self._node else None
        )
        self._children = Children(settings, root, destination.allows_remarks, os.getpid())
        self._part: ProcessReport | None = None
        #: Held by whoever is stopping the watch or writing the report. Nothing may interrupt that.
        self._busy = threading.Lock()
        self._signalled = False
        self._status: int | None = None

    def run(self, script: Script) -> int:
        """Run the script under the doctor and return the exit status. The process must end afterwards."""
        self._children.script = os.path.abspath(script.path) if script.path else script.name
        self._start()
        error = None
        try:
            script.run()
        except BaseException as raised:
            error = raised
        if os.getpid() != self._children.doctor_pid:  # The script forked, and this is its child.
            if error is not None:
                print_uncaught(error)
            return status_after(error)
        return self._finish(error)

    def _start(self) -> None:
        ExitHooks(lambda number: self._cut_short(status_after_signal(number)), self._cut_short).install()
        if self._settings.max_steps is not None and LIMIT_SIGNAL is not None:
            signal.signal(LIMIT_SIGNAL, lambda *_: self._halt())
        self._children.follow()
        self._watch.start()

    def _finish(self, error: BaseException | None) -> int:
        """Do what Python does when a script ends, in the same order, and then report."""
        stopped = self._watch.reached_limit
        if not stopped:
            if error is not None:
                print_uncaught(error)
            error = _join_threads() or error
        with self._busy, ctrl_c_ignored():
            self._part = self._watch.stop(error, None if stopped else status_after(error))
        if not self._signalled:
            vars(atexit)["_run_exitfuncs"]()  # Now, so that the report comes after all the script prints.
        self._busy.acquire()  # Never released: there is only one report.
        with ctrl_c_ignored():
            status = self._status = self._conclude(self._part)
        if any(not thread.daemon for thread in threading.enumerate()[1:]) or self._signalled:
            exit_now(status)
        return status

    def _halt(self) -> None:
        self._cut_short(None)

    def _cut_short(self, status: int | None) -> None:
        """Report and exit without unwinding, unless the report is already under way."""
        if self._status is not None:
            exit_now(self._status)
        if not self._busy.acquire(blocking=False):
            self._signalled = True
            return
        with ctrl_c_ignored():
            part = self._part or self._watch.stop(StepLimit() if status is None else None, status)
            exit_now(self._conclude(part))

    def _conclude(self, own: ProcessReport) -> int:
        report, fail_on = own.report, self._settings.fail_on
        sys.path[:0] = self._import_path  # The script's neighbours must not shadow what renders the report.
        with suppress(OSError):
            os.chdir(self._root)  # The report's paths are relative to it.
        try:
            report = self._with_children(own)
            if self._node is not None:
                merged = self._node.hand_in(replace(own, report=report))
                if merged is None:
                    # Any other status would make the launcher kill the ranks that are still working.
                    return doctor_status(report, fail_on) if report.script_exit else ExitStatus.CLEAN
                report = merged
            self._destination.deliver(report, self._terminal)
        except Exception as fault:
            report = replace(report, failure=describe_failure(fault))
            self._terminal.show(report)
        return doctor_status(report, fail_on)

    def _with_children(self, own: ProcessReport) -> Report:
        parts, lost = self._children.collect()
        report = merge([own, *parts])
        stopped = any(part.report.script_exit is None for part in parts)
        report.script_exit = None if stopped else own.report.script_exit
        if lost:
            report.unseen.append(f"{counted(lost, 'child process')} ended without a report, as after SIGKILL")
        elif self._node is None and not parts and (own.world_size or 1) > 1:
            report.unseen.append(
                "the other ranks, which ran without the doctor. "
                "To see them: torchrun --nproc-per-node N -m torchrules doctor script.py"
            )
        return report


def _join_threads() -> KeyboardInterrupt | None:
    """Wait for the script's threads, as Python does before it exits."""
    # Torch may yet import these, and they refuse to be imported once threading has shut down.
    importlib.import_module("concurrent.futures.thread")
    importlib.import_module("concurrent.futures.process")
    try:
        vars(threading)["_shutdown"]()
    except KeyboardInterrupt as interrupt:
        return interrupt
    return None
