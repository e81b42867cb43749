"""Following the processes that a script starts: any with `multiprocessing`, and ranks with `subprocess`."""

import functools
import itertools
import multiprocessing
import os
import pickle
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NoReturn

from torchrules.diagnostics._run.exits import ExitHooks, die_of, exit_now
from torchrules.diagnostics._run.live import LiveOutput
from torchrules.diagnostics._run.merge import ProcessReport, load_reports, report_file
from torchrules.diagnostics._run.script import Script
from torchrules.diagnostics._run.terminal import Terminal
from torchrules.diagnostics._run.watch import StepLimit, WatchedProcess
from torchrules.diagnostics._settings import Settings
from torchrules.diagnostics._statuses import status_after, status_after_signal

#: How a child at `--max-steps` stops the script, which may be waiting for its result.
LIMIT_SIGNAL: int | None = getattr(signal, "SIGUSR2", None)
#: How long children that are still running get to hand in their reports.
_GRACE_SECONDS = 10.0
#: How long they get to reach `--max-steps` too, before they are told to end.
_CATCH_UP_SECONDS = 2.0
_POLL_SECONDS = 0.02
#: Torch's own helper processes, which never train.
_HELPERS = ("torch.utils.data.", "torch.distributed.checkpoint.", "multiprocessing.managers")
#: The interpreter's options that take no word of their own.
_PLAIN_FLAGS = re.compile(r"-[uBOsqb]+|-[WX].+")
_OWN_RANKS = {name: os.environ.get(name) for name in ("RANK", "LOCAL_RANK")}
#: The ranks that this process has started with `subprocess`.
_ranks: list[subprocess.Popen[Any]] = []


@dataclass
class Children:
    """Follows the descendants of the doctor's process. Each of them gets a copy, by fork or by pickle."""

    settings: Settings
    root: Path
    allows_remarks: bool
    doctor_pid: int
    folder: Path | None = None
    #: The script's absolute path, or its module's name.
    script: str = ""

    def follow(self) -> None:
        """Watch every process that this one starts from now on."""
        start = getattr(BaseProcess.start, "unfollowed", BaseProcess.start)

        @functools.wraps(start)
        def start_followed(process: BaseProcess) -> None:
            target = getattr(process, "_target", None)
            if not str(getattr(target, "__module__", "")).startswith(_HELPERS):
                with suppress(OSError):  # With nowhere to leave its report, the child runs unwatched.
                    run = vars(process).get("run") or functools.partial(type(process).run, process)
                    vars(process)["run"] = _Child(run, self, self._make_folder())
            try:
                start(process)
            finally:
                if isinstance(vars(process).get("run"), _Child):
                    del vars(process)["run"]

        vars(start_followed)["unfollowed"] = start
        setattr(BaseProcess, "start", start_followed)  # noqa: B010
        self._follow_ranks()

    def _follow_ranks(self) -> None:
        start = getattr(subprocess.Popen.__init__, "unfollowed", subprocess.Popen.__init__)

        @functools.wraps(start)
        def start_followed(process: Any, args: Any, *more: Any, **options: Any) -> None:
            command = None
            if not (more or options.get("shell") or options.get("executable")):
                with suppress(OSError):
                    command = self._watched_command(args, options.get("env") or os.environ)
            start(process, command or args, *more, **options)
            process.args = args
            if command:
                _ranks.append(process)

        vars(start_followed)["unfollowed"] = start
        setattr(subprocess.Popen, "__init__", start_followed)  # noqa: B010

    def _watched_command(self, args: Any, environment: Mapping[str, str]) -> list[str] | None:
        """The command that starts a rank under the doctor, or `None` if `args` starts no rank.

        A rank is this interpreter on a script or a module: the same one again, or any with a rank of its own.
        """
        if not (isinstance(args, list | tuple) and all(isinstance(arg, str | os.PathLike) for arg in args)):
            return None
        python, *words = map(os.fspath, args or [""])
        flags = list(itertools.takewhile(_PLAIN_FLAGS.fullmatch, words))
        is_module = words[len(flags) : len(flags) + 1] == ["-m"]
        name, *arguments = words[len(flags) + is_module :] or ["-"]
        is_this_python = os.path.abspath(shutil.which(python) or "") == os.path.abspath(sys.executable)
        if name.startswith("-") or not is_this_python:
            return None
        has_a_rank = any(environment.get(each) not in (None, _OWN_RANKS[each]) for each in _OWN_RANKS)
        if not has_a_rank and (name if is_module else os.path.abspath(name)) != self.script:
            return None
        child = _Child(Script(name, arguments, is_module).run, self, self._make_folder())
        with tempfile.NamedTemporaryFile(dir=self.folder, suffix=".child", delete=False) as file:
            pickle.dump(child, file)
        return [python, *flags, "-m", f"{__package__}.rank", file.name]

    def _make_folder(self) -> Path:
        self.folder = self.folder or Path(tempfile.mkdtemp(prefix="torchrules-"))
        return self.folder

    def collect(self) -> tuple[list[ProcessReport], int]:
        """The reports of the children that trained or failed, and how many died without one. Ends any still running."""
        if self.folder is None:
            return [], 0
        if self.settings.max_steps is not None:
            _wait_for_reports(self.folder, _CATCH_UP_SECONDS)
        for child in _unfinished(self.folder):
            child.terminate()
        _wait_for_reports(self.folder, _GRACE_SECONDS)
        deadline = time.monotonic() + _GRACE_SECONDS
        for rank in _ranks:  # Python would let these run on, so they are not ended.
            with suppress(subprocess.TimeoutExpired):
                rank.wait(deadline - time.monotonic())
        parts = load_reports(self.folder)
        lost = len(_began(self.folder) - parts.keys())
        shutil.rmtree(self.folder, ignore_errors=True)
        return [part for part in parts.values() if part.report.backward_passes or _failed(part)], lost


def _began(folder: Path) -> set[str]:
    """The process ids of the children that have started to run."""
    return {path.stem for path in folder.glob("*.began")}


def _unfinished(folder: Path) -> list[BaseProcess]:
    pending = {pid for pid in _began(folder) if not report_file(folder, pid).exists()}
    return [child for child in multiprocessing.active_children() if str(child.pid) in pending]


def _wait_for_reports(folder: Path, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while _unfinished(folder) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def _failed(part: ProcessReport) -> bool:
    """Whether a child is a rank or has failed. SIGTERM is no failure, since pools end idle workers with it."""
    return part.rank is not None or part.report.script_exit not in (0, status_after_signal(signal.SIGTERM))


class _Child:
    """Replaces what a child process is to run, and runs that under the doctor."""

    def __init__(self, run: Callable[[], object], children: Children, folder: Path) -> None:
        self._run = run
        self._children = children
        self._folder = folder

    def __call__(self) -> None:
        children = self._children
        self._ending = threading.Lock()  # Made only here, since a lock cannot be pickled.
        live = None
        if children.allows_remarks:
            live = LiveOutput(Terminal(), children.settings.ignore, children.root, self._folder)
        self._watch = WatchedProcess(children.settings, children.root, live, self._halt, rank=None)
        with suppress(OSError):
            (self._folder / f"{os.getpid()}.began").touch()
        children.follow()
        ExitHooks(self._on_signal, lambda status: self._hand_in(None, status)).install()
        self._watch.start()
        try:
            self._run()
        except StepLimit:
            self._halt()
        except BaseException as error:
            # `mp.spawn` turns the real exception into `sys.exit(1)`.
            cause = error.__context__ if isinstance(error, SystemExit) else None
            self._hand_in(cause or error, status_after(error))
            raise
        if self._watch.reached_limit:
            self._halt()
        self._hand_in(None, 0)

    def _on_signal(self, number: int) -> None:
        if not self._ending.locked() or self._handed_in:
            self._hand_in(None, status_after_signal(number))
            die_of(number)

    @property
    def _handed_in(self) -> bool:
        return report_file(self._folder, str(os.getpid())).exists() or not self._folder.exists()

    def _halt(self) -> NoReturn:
        self._hand_in(StepLimit(), None)
        if LIMIT_SIGNAL is not None and self._folder.exists():
            with suppress(ProcessLookupError):
                os.kill(self._children.doctor_pid, LIMIT_SIGNAL)
        exit_now(0)

    def _hand_in(self, error: BaseException | None, status: int | None) -> None:
        if self._ending.acquire(blocking=False):
            part = self._watch.stop(error, status, expects_backward=False)
            with suppress(OSError):  # The doctor has gone, and its folder with it.
                part.save(self._folder, str(os.getpid()))
