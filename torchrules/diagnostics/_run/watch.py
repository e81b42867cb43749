"""One process under the doctor, from before it imports torch until it has a report."""

import math
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from torchrules.diagnostics._findings.ranks_diverge import Replica
from torchrules.diagnostics._imports import ImportHook
from torchrules.diagnostics._model import Report
from torchrules.diagnostics._run.live import LiveOutput
from torchrules.diagnostics._run.merge import ProcessReport
from torchrules.diagnostics._settings import Settings
from torchrules.diagnostics._triage import triage, triage_findings

if TYPE_CHECKING:
    from torchrules.diagnostics._session import Session

#: Looking after every pass would cost a tiny step too much, so looks are this fraction of the run apart.
_LOOK_SPACING = 1 / 64


class StepLimit(BaseException):
    """Unwinds the script at `--max-steps`. Not an `Exception`, so that training loops let it pass."""


class WatchedProcess:
    """Runs a session in this process. Where raising `StepLimit` cannot stop the script, it calls `halt`."""

    def __init__(
        self,
        settings: Settings,
        root: Path,
        live: LiveOutput | None,
        halt: Callable[[], object],
        rank: int | None,
    ) -> None:
        self._settings = settings
        self._root = root
        self._live = live
        self._halt = halt
        self._rank = rank
        self._world_size: int | None = None
        # Where a module of ours imports torch, wait for that module too: the session may need it whole.
        self._hook = ImportHook(
            lambda name: name == "torch" or name.startswith("torchrules."), self._importing
        )
        self._imports = 0
        self._session: Session | None = None
        self._failure: str | None = None
        self._next_look: float = 0
        self._pid = os.getpid()
        self.reached_limit = False

    def start(self) -> None:
        """Start at the script's own `import torch`, so that what it sets before that, such as threads, holds."""
        if "torch" in sys.modules:
            self._start_session()
        else:
            self._hook.apply()

    @contextmanager
    def _importing(self, spec: object) -> Iterator[None]:
        self._imports += 1
        try:
            yield
        finally:
            self._imports -= 1
        if not self._imports and "torch" in sys.modules and self._hook in sys.meta_path:
            self._hook.undo()
            self._start_session()

    def stop(
        self, error: BaseException | None, status: int | None, *, expects_backward: bool = True
    ) -> ProcessReport:
        """End the session and return this process's report. `status` is `None` if the doctor stopped the script."""
        ended = time.time()
        was_waiting = self._hook in sys.meta_path
        self._hook.undo()
        if was_waiting and status == 0 and expects_backward:
            self._start_session()  # The script never imported torch, and an empty session reports that.
        report, replicas = Report(), []
        try:
            if self._session is not None:
                self._note_rank()
                found = self._session.stop(None if status == 0 else error or SystemExit(status))
                report = triage(found, self._settings.ignore, self._root)
                replicas = [self._triaged(replica) for replica in self._session.replicas]
        except Exception as fault:
            self._failure = describe_failure(fault)
        report = replace(report, script_exit=status, failure=report.failure or self._failure)
        return ProcessReport(report, self._rank, self._world_size, ended, replicas)

    def _triaged(self, replica: Replica) -> Replica:
        findings = {
            kind: shown
            for kind, finding in replica.findings.items()
            for shown in triage_findings([finding], self._settings.ignore, self._root)
        }
        return replace(replica, findings=findings)

    def _start_session(self) -> None:
        if os.getpid() != self._pid:
            return
        try:
            from torchrules.diagnostics._session import Session

            on_finding = self._live.found if self._live else None
            session = Session(
                **self._settings.session_options, on_backward=self._passed, on_finding=on_finding
            )
            session.start()
            self._session = session
        except Exception as fault:
            self._failure = describe_failure(fault)

    def _passed(self, passes: int) -> None:
        if passes < self._next_look:
            return
        limit = self._settings.max_steps or math.inf
        self._next_look = min(passes + passes * _LOOK_SPACING, limit)
        if self._world_size is None:
            self._note_rank()  # Now, since scripts destroy their process group before they end.
        if self._live is not None:
            with suppress(Exception):  # What cannot be shown now is still in the report.
                self._live.passed(passes)
        if passes >= limit:
            swallowed, self.reached_limit = self.reached_limit, True
            if swallowed or threading.current_thread() is not threading.main_thread():
                self._halt()
            raise StepLimit

    def _note_rank(self) -> None:
        group = sys.modules.get("torch.distributed")
        if group is not None and group.is_available() and group.is_initialized():
            self._world_size = group.get_world_size()
            if self._world_size != 1:
                self._rank = group.get_rank()


def describe_failure(fault: BaseException) -> str:
    frame = traceback.extract_tb(fault.__traceback__)[-1]
    return f"{type(fault).__name__}: {fault} (at {frame.filename}:{frame.lineno})"
