"""The traceback of an exception that ended the script."""

import os
import sys
import types
from pathlib import Path

_DOCTOR = tuple(f"{Path(__file__).parents[2] / part}{os.sep}" for part in ("diagnostics", "_torch"))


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
