"""Compile generated source so that tracebacks and `inspect` can show it."""

import itertools
import linecache
import weakref
from typing import Any

from torchrules._rule.reading.blame import GENERATED

_serials = itertools.count()


def execute(title: str, source: str, namespace: dict[str, Any]) -> Any:
    """Run the source in the namespace, and take out its `apply`. The source is kept for as long as that lives."""
    filename = f"{GENERATED}{title} #{next(_serials)}>"
    exec(compile(source, filename, "exec"), namespace)
    apply = namespace.pop("apply")
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    weakref.finalize(apply, linecache.cache.pop, filename, None)
    return apply
