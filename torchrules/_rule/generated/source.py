"""Compile generated source so that tracebacks and `inspect` can show it."""

import itertools
import linecache
from typing import Any

from torchrules._rule.reading.blame import GENERATED

_serials = itertools.count()


def execute(title: str, source: str, namespace: dict[str, Any]) -> None:
    filename = f"{GENERATED}{title} #{next(_serials)}>"
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    exec(compile(source, filename, "exec"), namespace)
