"""Errors whose tracebacks end in the user's code."""

import inspect
import linecache
import os
from types import TracebackType
from typing import Any

from torchrules._errors import RuleError

_LIBRARY = os.path.dirname(os.path.dirname(__file__)) + os.sep
GENERATED = "<torchrules "


def blamed(culprit: Any, problem: str, fix: str) -> RuleError:
    """An error to raise. Its traceback will end at the definition of `culprit`, a function."""
    error = RuleError(f"{problem}\n{fix}")
    code = getattr(inspect.unwrap(getattr(culprit, "__func__", culprit)), "__code__", None)
    if code is None or code.co_filename.startswith(_LIBRARY):
        return error
    line = code.co_firstlineno
    while linecache.getline(code.co_filename, line).lstrip().startswith("@"):
        line += 1
    width = max(len(linecache.getline(code.co_filename, line).rstrip()) - len("raise()"), 1)
    # Python makes a frame only by running code, so run a `raise` that claims to stand on that line.
    stand_in = compile("\n" * (line - 1) + f"raise({'E':{width}})", code.co_filename, "exec")
    try:
        exec(stand_in.replace(co_name=code.co_name), {"E": LookupError})
    except LookupError as raised:
        error.__traceback__ = raised.__traceback__ and raised.__traceback__.tb_next
    return error


def hide_library_frames(error: BaseException) -> None:
    """Drop our frames from the traceback of an error that the user's code raised or is blamed for."""
    entries = []
    entry = error.__traceback__
    while entry is not None:
        if not entry.tb_frame.f_code.co_filename.startswith((_LIBRARY, GENERATED)):
            entries.append(entry)
        entry = entry.tb_next
    if not entries and not isinstance(error, RuleError):
        return  # A fault of ours: its frames are all there is to go on.
    kept = None
    for entry in reversed(entries):
        kept = TracebackType(kept, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    error.__traceback__ = kept


def listing(names: Any) -> str:
    return ", ".join(f"`{name}`" for name in names)
