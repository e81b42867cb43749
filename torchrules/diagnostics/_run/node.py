"""The ranks that a launcher such as torchrun started on this machine, each under its own doctor.

No rank waits for another. Each leaves its report in a folder they share, and the last to end merges them.
"""

import hashlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from torchrules.diagnostics._model import Report
from torchrules.diagnostics._report.phrases import name_ranks
from torchrules.diagnostics._run.destination import Destination
from torchrules.diagnostics._run.merge import ProcessReport, load_reports, merge

if sys.platform != "win32":
    import fcntl

#: In the shared folder: the lock that ranks take in turn, and the name that this node's report has claimed.
_TURN, _CLAIM = "turn", "output"


class Node:
    """The ranks on this machine, as one of them sees them."""

    def __init__(self, rank: int, world_size: int, destination: Destination) -> None:
        self.rank = rank
        self._destination = destination
        local_rank, local_size = _local_rank(), _number("LOCAL_WORLD_SIZE")
        if local_rank is None or local_size is None or sys.platform == "win32":
            local_rank, local_size = 0, 1  # The launcher does not say who the neighbours are.
        self._ranks = range(rank - local_rank, rank - local_rank + local_size)
        self._one_of_several = local_size < world_size
        self.folder = _shared_folder() if local_size > 1 else Path(tempfile.mkdtemp(prefix="torchrules-"))
        with self._turn():
            if self._alive_file(rank).exists():  # An earlier launch was killed before it tidied up.
                for stale in set(self.folder.iterdir()) - {self.folder / _TURN}:
                    stale.unlink()
            # The lock ends with this process, however it ends. Forked workers do not inherit such a lock.
            self._alive = self._alive_file(rank).open("w")
            _lock(self._alive.fileno())
            if self._one_of_several and destination.path and not (self.folder / _CLAIM).exists():
                _remove_file(destination.path)

    @staticmethod
    def join(destination: Destination) -> "Node | None":
        rank, world_size = _number("RANK"), _number("WORLD_SIZE")
        if rank is None or world_size is None or world_size < 2:
            return None
        return Node(rank, world_size, destination)

    def hand_in(self, part: ProcessReport) -> Report | None:
        """Save this rank's report. Returns the node's merged report if this rank is the last to end."""
        with self._turn():
            part.save(self.folder, str(self.rank))
            parts = load_reports(self.folder)
            missing = [rank for rank in self._ranks if str(rank) not in parts]
            report = merge(list(parts.values()))
            if missing:
                report.unseen.append(
                    f"{name_ranks(missing)} ended without a report, as after SIGKILL or a crash"
                )
                report.script_exit = report.script_exit or 1
            self._claim_output()
            if any(self._may_report(rank) for rank in missing):
                # This stands only if those ranks are killed before they can replace it.
                if self._destination.is_plain_file:
                    self._destination.save(report)
                return None
        shutil.rmtree(self.folder, ignore_errors=True)
        return report

    def _alive_file(self, rank: int) -> Path:
        """The file that a rank keeps locked for as long as it lives."""
        return self.folder / f"{rank}.alive"

    def _may_report(self, rank: int) -> bool:
        try:
            with self._alive_file(rank).open("r+") as alive:
                _lock(alive.fileno(), wait=False)
        except OSError:  # It has not started yet, or it holds its lock.
            return True
        return False

    def _claim_output(self) -> None:
        """Choose the report's file name. The first node keeps the given one, and others add their first rank."""
        path = self._destination.path
        if not self._one_of_several or path is None or not self._destination.is_plain_file:
            return
        claim = self.folder / _CLAIM
        if not claim.exists():
            try:
                path.touch(exist_ok=False)
            except FileExistsError:
                path = path.with_stem(f"{path.stem}.rank{self._ranks[0]}")
            claim.write_bytes(os.fsencode(path.name))
        self._destination.rename(os.fsdecode(claim.read_bytes()))

    @contextmanager
    def _turn(self) -> Iterator[None]:
        with (self.folder / _TURN).open("w") as file:
            _lock(file.fileno())
            yield


def _number(variable: str) -> int | None:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else None


def _local_rank() -> int | None:
    """This process's rank on its node. Under `--virtual-local-rank` only its error file's folder tells."""
    folder = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", "")).parent.name
    if folder.isdecimal():
        return int(folder)
    return _number("RANK") if _number("LOCAL_WORLD_SIZE") == _number("WORLD_SIZE") else _number("LOCAL_RANK")


def _lock(fd: int, *, wait: bool = True) -> None:
    if sys.platform != "win32":
        fcntl.lockf(fd, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)


def _remove_file(path: Path) -> None:
    with suppress(OSError):
        if path.is_file() and not path.is_symlink():
            path.unlink()


def _shared_folder() -> Path:
    """A folder that only this launch's ranks on this node share."""
    # torchrun gives each rank `<a new folder for the attempt>/<local rank>/error.json`.
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE")
    launch = os.path.dirname(os.path.dirname(error_file)) if error_file else os.getppid()
    variables = ("MASTER_PORT", "GROUP_RANK", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT")
    key = repr([os.getuid(), launch, *map(os.environ.get, variables)])
    folder = Path(tempfile.gettempdir(), f"torchrules-{hashlib.sha256(key.encode()).hexdigest()[:16]}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise PermissionError(f"{folder} belongs to another user")
    return folder
