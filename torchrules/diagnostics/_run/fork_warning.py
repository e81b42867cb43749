"""From 3.12, Python warns of a fork in a process with threads. The doctor's own must not be the reason.

That thread only waits on a pipe, so it holds no lock that a child could inherit. It cannot be stopped for the
fork instead, since some versions count threads after the hooks that would start it again.
"""

import os
import sys
import threading
import warnings
from typing import Any


def excuse_one_thread() -> None:
    if sys.version_info >= (3, 12):
        _watched_pids.add(os.getpid())
        os.register_at_fork(before=_add_filter, after_in_child=_remove_filter)


class _OnlyOurThread:
    """Stands for a filter's pattern, so that threads are counted when Python counts them.

    Any earlier would be wrong, as BLAS ends its own threads during the fork.
    """

    def match(self, message: str) -> bool:
        _remove_filter()
        return "is multi-threaded, use of fork" in message and _other_threads() == 1


_FILTER: Any = ("ignore", _OnlyOurThread(), DeprecationWarning, None, 0)
#: A forked child inherits the hooks but not the thread.
_watched_pids: set[int] = set()


def _add_filter() -> None:
    # A new list, since Python may be reading the old one; `filterwarnings` would repeat earlier warnings.
    if os.getpid() in _watched_pids:
        warnings.filters = [_FILTER, *warnings.filters]


def _remove_filter() -> None:
    warnings.filters = [each for each in warnings.filters if each is not _FILTER]


def _other_threads() -> int:
    try:
        return len(os.listdir("/proc/self/task")) - 1
    except OSError:
        return threading.active_count()  # It counts the caller's thread and not ours.
