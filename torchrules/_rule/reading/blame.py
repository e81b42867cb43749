"""Errors whose tracebacks end in the user's code."""

import inspect
import itertools
import linecache
import os
import sys
import traceback
from types import FrameType, TracebackType
from typing import Any, TypeVar

from torchrules import _errors
from torchrules._errors import RuleError

E = TypeVar("E", bound=BaseException)

_LIBRARY = os.path.dirname(_errors.__file__) + os.sep
GENERATED = "<torchrules "


def _reduce(error: BaseException) -> tuple[object, ...]:
    return RuleError, error.args


def shown_as_rule_error(kind: type[E]) -> type[E]:
    """Make a subclass print and pickle as `RuleError`, the one exception that users need to know."""
    kind.__name__ = kind.__qualname__ = RuleError.__name__
    kind.__module__ = RuleError.__module__
    kind.__reduce__ = _reduce  # type: ignore[method-assign, assignment]
    return kind


@shown_as_rule_error
class Mistake(RuleError):
    """A method is wrong, as opposed to a mode being one that the rule cannot serve."""


def blamed(culprit: Any, problem: str, fix: str, kind: type[RuleError] = RuleError) -> RuleError:
    """An error to raise. Its traceback will end at the definition of `culprit`, a function."""
    error = kind(f"{problem}\n{fix}")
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


def without_library_frames(error: E) -> E:
    """The error without our frames in its traceback, unless it is a fault of our own."""
    places = []
    entry = error.__traceback__
    while entry is not None:
        places.append((entry.tb_frame, entry.tb_lasti, entry.tb_lineno))
        entry = entry.tb_next
    places = [place for place in places if not _is_ours(place[0])]
    if not places and not isinstance(error, RuleError):
        return error
    if not places:  # No method is to blame, so end at the line that called us.
        callers = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if not _is_ours(frame))
        places = [(frame, frame.f_lasti, frame.f_lineno) for frame in itertools.islice(callers, 1)]
    kept = None
    for place in reversed(places):
        kept = TracebackType(kept, *place)
    return error.with_traceback(kept)


def _is_ours(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith((_LIBRARY, GENERATED))
