"""Where the report goes: a file, stdout or stderr."""

import os
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from torchrules.diagnostics._model import Report
from torchrules.diagnostics._report import render
from torchrules.diagnostics._report.phrases import verdict
from torchrules.diagnostics._run.terminal import Terminal, flush_script_output
from torchrules.diagnostics._settings import FORMATS, UsageError

_STDOUT, _STDERR = 1, 2


def format_of(output: str | None) -> str | None:
    suffix = Path(output or "").suffix.lower().removeprefix(".")
    return suffix if suffix in FORMATS else {"htm": "html"}.get(suffix)


@dataclass
class Destination:
    """A file, stdout where `output` is `-`, or stderr where it is `None`."""

    output: str | None
    format: str

    def __post_init__(self) -> None:
        # Fixed now, since the script may change directory or redirect its streams.
        self.path = None if self.output is None else Path.cwd() / os.path.expanduser(self.output)
        stream = _STDOUT if self.output == "-" else _open_as(self.path)
        if stream is not None:
            self.path = None
        self._stream = None if stream is None or stream == _STDERR else os.dup(stream)

    @property
    def allows_remarks(self) -> bool:
        """Whether the doctor may write more than the report to stderr, which a program might be parsing."""
        return self.path is not None or self._stream is not None or self.format == "text"

    @property
    def is_plain_file(self) -> bool:
        return self.path is not None and (self.path.is_file() or not self.path.exists())

    def rename(self, name: str) -> None:
        if self.path is not None and self.output is not None:
            self.path, self.output = self.path.with_name(name), str(Path(self.output).with_name(name))

    def check(self, script: Path | None) -> None:
        """Refuse, before the script starts, a file that could not be written after it."""
        if self.path is None:
            return
        try:
            if self.path.is_dir() or str(self.output).endswith(("/", os.sep)):
                raise UsageError(f"cannot write --output {self.output!r}: it is a folder")
            if script is not None and self.path.exists() and self.path.samefile(script):
                raise UsageError(f"--output {self.output!r} would overwrite the script")
            if self.path.suffix == ".py":
                raise UsageError(f"--output {self.output!r} is Python source; name a file for the report")
            if self.path.is_file():
                self.path.open("ab").close()
            elif not self.path.exists():
                draft = _draft_of(self.path.resolve())
                draft.touch()
                draft.unlink()
        except OSError as error:
            raise UsageError(f"cannot write --output {self.output!r}: {error.strerror}") from None

    def deliver(self, report: Report, terminal: Terminal) -> None:
        if self.path is not None:
            self.save(report)
            terminal.write(f"torchrules: {verdict(report)}; report in {self.output}\n")
        elif self._stream is not None:
            flush_script_output()
            with suppress(BrokenPipeError), open(self._stream, "wb", closefd=False) as stream:
                stream.write(render(report, self.format).encode())
        elif self.format == "text":
            terminal.show(report)
        else:
            terminal.write(render(report, self.format))

    def save(self, report: Report) -> None:
        """Replace the file in one step, so that nobody reads half a report."""
        if self.path is None:
            return
        content = render(report, self.format).encode()
        target = self.path.resolve()
        if self.path.exists() and not (target.is_file() and os.access(target.parent, os.W_OK)):
            self.path.write_bytes(content)  # A pipe, a device, or a file in a closed folder.
            return
        target.parent.mkdir(parents=True, exist_ok=True)  # Scripts often clear their output folder.
        draft = _draft_of(target)
        try:
            draft.write_bytes(content)
            with suppress(OSError):
                shutil.copymode(target, draft)  # A report quotes source, so a private file stays private.
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


def _open_as(path: Path | None) -> int | None:
    """The descriptor that already writes to `path`, as for /dev/stdout. Replacing it would lose the log."""
    if path is None:
        return None
    numbered = [int(path.name)] if path.name.isdecimal() and path.parent.name == "fd" else []
    standard = (_STDERR, _STDOUT) if path.name == "stderr" else (_STDOUT, _STDERR)
    for fd in (*numbered, *standard):
        with suppress(OSError):
            if os.path.samestat(path.stat(), os.fstat(fd)):
                return fd
    return None


def _draft_of(path: Path) -> Path:
    return path.with_name(f".torchrules-{os.urandom(6).hex()}.tmp")
