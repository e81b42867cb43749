"""Running the user's script exactly as `python` would."""

import builtins
import importlib.machinery
import importlib.util
import linecache
import os
import pkgutil
import re
import runpy
import sys
import types
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchrules.diagnostics import _sources
from torchrules.diagnostics._settings import UsageError

_DOCTOR = tuple(f"{Path(__file__).parents[2] / part}{os.sep}" for part in ("diagnostics", "_torch"))


@dataclass(frozen=True)
class Script:
    """What follows `python`: a file, a folder or zip with a `__main__.py`, `-` for stdin, or a module."""

    name: str
    arguments: Sequence[str]
    is_module: bool = False

    @property
    def path(self) -> Path | None:
        return None if self.is_module or self.name == "-" else Path.cwd() / self.name

    @property
    def folder(self) -> Path:
        path = self.path.resolve() if self.path else Path.cwd()
        return path if path.is_dir() else path.parent

    def check(self) -> None:
        """Refuse what cannot be run, without running any of it."""
        if self.is_module:
            if not _module_exists(self.name):
                raise UsageError(f"no module named {self.name!r} that python -m could run")
        elif self.path is not None:
            if not self.path.exists():
                advice = "; name the script alone" if re.fullmatch(r"python[\d.]*", self.name) else ""
                raise UsageError(f"cannot run {self.name!r}: no such file{advice}")
            if self.path.suffix == ".ipynb":
                raise UsageError(
                    f"cannot run {self.name!r}: in a notebook, run `%load_ext torchrules` "
                    "and start a cell with `%%doctor`"
                )
            if not os.access(self.path, os.R_OK):
                raise UsageError(f"cannot run {self.name!r}: permission denied")
            archive = pkgutil.get_importer(str(self.path))
            if archive is not None and archive.find_spec("__main__") is None:
                raise UsageError(f"cannot run {self.name!r}: it has no __main__.py")

    def run(self) -> None:
        """Run the script as `__main__`. Its globals stay in `sys.modules["__main__"]`."""
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        vars(main)["__builtins__"] = builtins
        if sys.version_info < (3, 14):
            main.__annotations__ = {}
        sys.argv[:] = ["-m" if self.is_module else self.name, *self.arguments]
        sys.orig_argv[1:] = [*(["-m"] if self.is_module else []), self.name, *self.arguments]
        # It is what the interpreter itself calls for -m, folders and zips; `run_module` discards the globals.
        run_as_main = vars(runpy)["_run_module_as_main"]
        if self.is_module:
            _lead_path(os.getcwd())
            run_as_main(self.name)
        elif self.path is None:
            _run_stdin(vars(main))
        elif pkgutil.get_importer(str(self.path)) is not None:
            _lead_path(str(self.path))
            run_as_main("__main__", alter_argv=False)
        else:
            _run_file(os.path.join(os.getcwd(), self.name), vars(main))


def _run_stdin(namespace: dict[str, Any]) -> None:
    _lead_path("")
    source, name = sys.stdin.buffer.read(), "<stdin>"
    code = compile(source, name, "exec", dont_inherit=True)
    lines = importlib.util.decode_source(source).splitlines(keepends=True)
    linecache.cache[name] = (len(source), None, lines, name)  # So that findings can quote it.
    namespace.update(__file__=name, __cached__=None)
    exec(code, namespace)


def _run_file(file: str, namespace: dict[str, Any]) -> None:
    _lead_path(os.path.dirname(os.path.realpath(file)))
    _sources.remember(file)
    loader = importlib.machinery.SourceFileLoader("__main__", file)
    namespace.update(__file__=file, __cached__=None, __loader__=loader)
    exec(compile(Path(file).read_bytes(), file, "exec", dont_inherit=True), namespace)


def _lead_path(entry: str) -> None:
    """Put the script's folder first on the path, unless -P or -I told this interpreter not to."""
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        sys.path[0] = entry


def _module_exists(name: str) -> bool:
    """Whether `python -m` could run the module. It imports nothing, since a parent package is user code."""
    top, _, rest = name.partition(".")
    saved = sys.path[:]
    _lead_path(os.getcwd())
    try:
        spec = importlib.util.find_spec(top) if top else None
    finally:
        sys.path[:] = saved
    for part in rest.split(".") if rest else ():
        if spec is None or spec.submodule_search_locations is None:
            return False
        spec = _find_in(part, spec.submodule_search_locations)
    if spec is not None and spec.submodule_search_locations is not None:
        spec = _find_in("__main__", spec.submodule_search_locations)
    return spec is not None


def _find_in(name: str, folders: Sequence[str]) -> importlib.machinery.ModuleSpec | None:
    finders = (pkgutil.get_importer(folder) for folder in folders)
    return next((spec for finder in finders if finder and (spec := finder.find_spec(name))), None)


def print_uncaught(error: BaseException) -> None:
    """Print what Python prints for an uncaught exception, without the doctor's frames."""
    if isinstance(error, SystemExit):
        if not isinstance(error.code, int | None):
            print(error.code, file=sys.stderr)
        return
    whole = error.__traceback__
    _hide_doctor(error)
    try:
        sys.excepthook(type(error), error, error.__traceback__)
    except BaseException as broken:
        _hide_doctor(broken)
        sys.__excepthook__(type(broken), broken, broken.__traceback__)
    error.__traceback__ = whole  # The session reads it.


def _hide_doctor(error: BaseException) -> None:
    kept = []
    entry = error.__traceback__
    while entry is not None:
        if not entry.tb_frame.f_code.co_filename.startswith(_DOCTOR):
            kept.append(entry)
        entry = entry.tb_next
    for outer in reversed(kept):
        entry = types.TracebackType(entry, outer.tb_frame, outer.tb_lasti, outer.tb_lineno)
    error.__traceback__ = entry
