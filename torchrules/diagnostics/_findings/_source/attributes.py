"""Where a class sets an attribute."""

import ast
import functools
from types import CodeType

from torchrules.diagnostics._findings._source.locations import locate_node
from torchrules.diagnostics._findings._source.syntax import Function, attributes_in, definition_of, parent_of
from torchrules.diagnostics._model import Location


@functools.lru_cache(maxsize=256)
def methods_of(cls: type) -> list[tuple[CodeType, Function]]:
    """Those whose source can be read, properties too, apart from torch's own."""
    found = []
    for base in cls.__mro__:
        if base.__module__.startswith("torch."):
            continue
        for member in vars(base).values():
            method = getattr(member, "fget", member)
            code = getattr(getattr(method, "__wrapped__", method), "__code__", None)
            if isinstance(code, CodeType) and (function := definition_of(code)):
                found.append((code, function))
    return found


def locate_assignment(cls: type, name: str, note: str) -> Location | None:
    """The line that sets `self.name`."""
    for code, function in methods_of(cls):
        for node in attributes_in(function, name):
            if isinstance(node.ctx, ast.Store):
                return locate_node(code.co_filename, parent_of(node), note)
    return None
